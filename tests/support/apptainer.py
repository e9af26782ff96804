"""Finds Apptainer, and builds a small image from this machine's own programs, without a registry."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

TOOLS = Path(__file__).parents[2] / ".tools/apptainer/bin"
PROGRAMS = ("bash", "cat", "env", "mkdir", "mktemp", "nproc", "sleep")
PAYLOAD = "read from the image after the signal\n"
# As a CUDA or NGC image does, it sets variables of its own.
ENVIRONMENT = "export FROM_SETUP=image SAME_AS_SHELL=image FROM_PROFILE=image ONLY_IMAGE=image\n"


def environment():
    """Return the variables under which `apptainer` runs without setuid, or None if it is not installed."""
    path = f"{os.environ['PATH']}:{TOOLS}"
    return {"PATH": path, "APPTAINER_USERNS": "1"} if shutil.which("apptainer", path=path) else None


def build_image(folder):
    """Return a SIF file with bash, a few commands and the file /payload."""
    root = folder / "root"
    for name in ("bin", "etc", "usr", "var/tmp", ".singularity.d/env"):
        (root / name).mkdir(parents=True)
    for program in map(shutil.which, PROGRAMS):
        shutil.copy(program, root / "bin")
        for library in re.findall(r"/\S+", subprocess.check_output(["ldd", program], text=True)):
            (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, root / library[1:])
    (root / "bin/sh").symlink_to("bash")
    for name in ("etc/passwd", "etc/group"):
        (root / name).touch()
    (root / "payload").write_text(PAYLOAD)
    (root / ".singularity.d/env/80-test.sh").write_text(ENVIRONMENT)
    command = ["apptainer", "--quiet", "build", folder / "small.sif", root]
    subprocess.run(command, env=os.environ | environment(), check=True, capture_output=True)
    return folder / "small.sif"


def build_python_image(folder):
    """Return one image as a folder and as a SIF file. It holds this machine's Python and its standard library."""
    root, library = folder / "root", Path(sysconfig.get_path("stdlib"))
    unused = shutil.ignore_patterns("site-packages", "test", "config-*", "idlelib", "ensurepip", "*.opt-?.pyc")
    shutil.copytree(library, root / "usr/lib" / library.name, ignore=unused)
    for name in ("bin", "usr/bin", "etc", "dev", "proc", "sys", "tmp", "var/tmp", ".singularity.d/env"):
        (root / name).mkdir(parents=True, exist_ok=True)
    programs = {"usr/bin/python3": os.path.realpath(sys.executable), "bin/sh": shutil.which("bash")}
    for name, program in programs.items():
        shutil.copy(program, root / name)
    listed = subprocess.check_output(["ldd", *programs.values(), *library.glob("lib-dynload/*.so")], text=True)
    for path in set(re.findall(r"(/\S+) \(0x", listed)):
        # libpython may lie in a folder that only its owner can enter.
        target = root / ("usr/lib/" + Path(path).name if "libpython" in path else path[1:])
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
    for name in ("etc/passwd", "etc/group"):
        (root / name).touch()
    (root / ".singularity.d/env/80-test.sh").write_text("export PYTHONHOME=/usr LD_LIBRARY_PATH=/usr/lib\n")
    for options in (["--sandbox", folder / "python"], ["--mksquashfs-args", "-comp lz4", folder / "python.sif"]):
        command = ["apptainer", "--quiet", "build", *options, root]
        subprocess.run(command, env=os.environ | environment(), check=True, capture_output=True)
    return folder / "python", folder / "python.sif"
