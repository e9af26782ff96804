"""`make setup` on systems that are too old for the lock file, and the files from which the images are built."""

import configparser
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


def set_up(user, glibc, machine, *arguments):
    """Run the script on a made-up system, with a uv that only prints its arguments and stops the script."""
    user.on_path("getconf", f"echo glibc {glibc}")
    user.on_path("uname", f"echo {machine}")
    user.on_path("uv", 'echo "uv $*"; exit 9')
    return subprocess.run([ROOT / "scripts/environment.sh", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(("glibc", "machine", "needed"), [("2.28", "x86_64", "2.31"), ("2.31", "aarch64", "2.34")])
def test_an_old_system_is_pointed_to_the_image_and_can_still_get_the_launcher(user, glibc, machine, needed):
    done = set_up(user, glibc, machine, "native")
    assert (done.returncode, done.stdout) == (2, "")
    assert f"has glibc {glibc}" in done.stderr and f"need glibc {needed}" in done.stderr
    assert "docs/containers.md" in done.stderr
    assert set_up(user, glibc, machine, "launcher").returncode == 9
    assert set_up(user, needed, machine, "native").returncode == 9


def test_the_arm_environment_takes_wheels_that_run_on_rhel_9(user):
    assert "--python-platform aarch64-manylinux_2_34 " in set_up(user, "2.28", "x86_64", "arm", "/python").stdout


@pytest.mark.parametrize("target", [["native"], ["arm", "/python"]])
def test_the_engines_and_trackers_are_installed_without_what_has_no_wheel(user, target):
    user.on_path("getconf", "echo glibc 2.34")
    user.on_path("uv", '[ "$1" = venv ] && exit 0; cat; exit 9')
    done = subprocess.run([ROOT / "scripts/environment.sh", *target], capture_output=True, text=True)
    names = set(re.findall(r"(?m)^([\w-]+)==", done.stdout))
    assert {"vllm", "wandb", "mlflow-skinny"} <= names
    assert not names & {"reasoning-gym", "cellpylib", "pycosat", "zss"}


def test_setup_goes_on_if_reasoning_gym_cannot_be_built(user):
    user.on_path("getconf", "echo glibc 2.34")
    user.on_path("uv", 'case "$*" in *"-r -") ! grep pycosat ;; *--editable*) exit 9 ;; esac')
    done = subprocess.run([ROOT / "scripts/environment.sh", "native"], capture_output=True, text=True)
    assert done.returncode == 9 and "reasoning-gym is left out" in done.stderr


def test_both_images_are_built_from_everything_that_the_package_needs():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    needed = set(re.findall(r"= (\S+)", setup["options"]["package_dir"]))
    needed |= {"setup.cfg", "pyproject.toml", "README.md", "LICENSE", "requirements.lock", "containers/install.sh"}
    definition = (ROOT / "containers/slurm-rl.def").read_text()
    assert set(re.findall(r"^ +(\S+) /opt/source/", definition, re.MULTILINE)) == needed
    ignored = (ROOT / "containers/Dockerfile.dockerignore").read_text()
    assert set(re.findall(r"^!(\S+)", ignored, re.MULTILINE)) == needed
    base = re.compile(r"BASE=(\S+)")
    assert base.search(definition)[1] == base.search((ROOT / "containers/Dockerfile").read_text())[1]


def test_every_package_is_installed():
    listed = configparser.ConfigParser()
    listed.read(ROOT / "setup.cfg")
    found = {path.parent.relative_to(ROOT) for top in ("launcher", "trainer") for path in (ROOT / top).rglob("*.py")}
    data = {f"launcher.{name}" for name in ("clusters", "recipes", "suites", "templates")}
    assert set(listed["options"]["packages"].split()) == {".".join(path.parts) for path in found} | data
