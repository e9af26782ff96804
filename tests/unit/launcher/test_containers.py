"""Container settings, and the options that they become. pyxis cannot be installed here, so srun is replaced."""

import json
import subprocess
import sys

import pytest

PYXIS = ("cluster=h100", "cluster.container.image=i.sqsh")


@pytest.fixture
def srun_gets(user):
    """Runs the script's own `prepare` and `launch`, and returns the arguments and the variables that srun receives."""
    show = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    user.on_path("srun", f'exec {sys.executable} -S -c "{show}" "$@"')

    def srun_gets(*settings, **variables):
        script = user.script(*settings, "--", "true").replace('supervise "$@"\n', "prepare; launch")
        env = {name: value for name, value in user.env.items() if not name.startswith("NVIDIA_")} | variables
        done = subprocess.run(["bash", user.write("job.sh", script)], env=env, capture_output=True, check=True)
        return json.loads(done.stdout.splitlines()[-1])

    return srun_gets


def test_pyxis_is_asked_for_the_gpus_before_the_container_starts(srun_gets):
    _, env = srun_gets(*PYXIS)
    assert (env["NVIDIA_VISIBLE_DEVICES"], env["NVIDIA_DRIVER_CAPABILITIES"]) == ("all", "compute,utility")
    assert "NVIDIA_VISIBLE_DEVICES" not in srun_gets(*PYXIS, "cluster.device=cpu")[1]


def test_enroots_hooks_get_their_variables_from_the_profile_and_srun_keeps_its_own_path(srun_gets):
    hooks = {"NVIDIA_DRIVER_CAPABILITIES": "all", "MELLANOX_VISIBLE_DEVICES": "0,1", "ENROOT_RESTRICT_DEV": "y"}
    _, env = srun_gets(
        *PYXIS, *(f"cluster.env.{name}={value}" for name, value in hooks.items()), "cluster.env.PATH=/in"
    )
    assert hooks.items() <= env.items() and env["PATH"] != "/in"


def test_a_variable_that_pyxis_withholds_from_enroot_gets_a_notice(user):
    notices = user("submit", "--dry-run", *PYXIS, "cluster.env.ENROOT_CACHE_PATH=/a", "--", "true").stderr
    assert "cluster.env.ENROOT_CACHE_PATH" in notices and "enroot.conf" in notices


def test_pyxis_mounts_expand_the_users_variables_and_nothing_else(user, srun_gets):
    mounts = "cluster.container.mounts=[$JOB_DISK, '/a $(b):/c']"
    arguments, _ = srun_gets(*PYXIS, mounts, "runs_dir=/r/$JOB_DISK", "name=x", JOB_DISK="/local/7")
    (given,) = (word.partition("=")[2] for word in arguments if word.startswith("--container-mounts="))
    ours = {f"{path}:{path}" for path in (user.folder, "/r/$JOB_DISK/x")}
    assert set(given.split(",")) == {"/local/7:/local/7", "/a $(b):/c", *ours}


def test_a_sif_image_runs_under_apptainer_and_is_refused_for_pyxis(user):
    image = ("cluster=h100", "cluster.container.image=i.sif")
    script = user.script(*image, "--", "true")
    assert "apptainer exec" in script and "--container-image" not in script
    user.write("i.sif", "#!/usr/bin/env run-singularity\n\0SIF_MAGIC\0")
    assert "runtime=pyxis: cannot run" in user.refused(*image, "cluster.container.runtime=pyxis", "--", "true")


def test_unpack_is_refused_for_pyxis(user):
    assert "cluster.container.unpack=false" in user.refused(*PYXIS, "cluster.container.unpack=false", "--", "true")


def test_an_image_file_that_is_missing_gets_a_notice_before_the_queue(user):
    user.on_path("sbatch", "echo Submitted batch job 1")
    assert "i.sqsh: there is no such file here" in user("submit", *PYXIS, "--", "true").stderr
    user.write("i.sqsh", "")
    assert "no such file" not in user("submit", *PYXIS, "name=second", "--", "true").stderr
