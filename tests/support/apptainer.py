"""Finds Apptainer, and builds a small image from this machine's own programs, without a registry."""

import os
import re
import shutil
import subprocess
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
