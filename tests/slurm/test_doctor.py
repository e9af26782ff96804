"""What `doctor` says of a cluster that is not ready. No rank here starts the engines."""

import contextlib
import getpass
import re
import signal
import subprocess
import sys
import venv

import pytest
import yaml

from tests.support.cluster import until
from tests.support.doctor_report import EVERY, TWO_NODES, Printed, closed_port, doctor, without_engines


def on_second_node(user, shell):
    template = user.folder / "ours.j2"
    block = f"if ((RANK == 1)); then {shell}; fi"
    template.write_text(f'{{% extends "job.sbatch.j2" %}}{{% block task %}}{block}{{% endblock %}}')
    return f"cluster.template={template}"


@contextlib.contextmanager
def running(user, *settings):
    command = [sys.executable, "-m", "launcher", "doctor", *TWO_NODES, *settings]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    env = user.env | {"HF_HUB_CACHE": str(user.folder / "hub"), "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, env=env, cwd=user.folder, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_login_failures_name_the_choices_and_queue_nothing(user):
    assert "requeue, cancel" in doctor(user, *TWO_NODES, "cluster.partition=nope").only_failure("partition")
    assert "at most 4 GPU(s), not cluster.gpus_per_node=8" in doctor(user, "cluster=h100").only_failure("partition")
    assert "at most 7-00:00:00" in doctor(user, *TWO_NODES, "time=30-0").only_failure("partition")
    (user.folder / "file").touch()
    assert "set runs_dir" in doctor(user, *TWO_NODES, "runs_dir=file/runs").only_failure("folder")
    assert not list(user.folder.glob("runs/*"))


@pytest.mark.parametrize("slurm", ["AccountingStorageEnforce=associations,qos"], indirect=True)
def test_accounts_and_qos_are_checked_where_slurm_enforces_them(user, slurm):
    slurm("sacctmgr", "-i", "add", "qos", "urgent")
    slurm("sacctmgr", "-i", "add", "account", "research")
    slurm("sacctmgr", "-i", "add", "user", getpass.getuser(), "account=research", "qos=normal")
    assert "research" in doctor(user, *TWO_NODES, "cluster.account=nope").only_failure("account")
    urgent = (*TWO_NODES, "cluster.account=research", "cluster.qos=urgent")
    printed = doctor(user, *urgent)
    assert "choose one of normal" in printed.only_failure("QOS") and printed.verdicts["account"] == "pass"
    user.on_path("sacctmgr", "exit 1")  # then sbatch is the one to refuse
    assert "Invalid qos" in doctor(user, *urgent).only_failure("job")


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("cluster.sbatch.constraint=nope", "sbatch refused the job"),
        ("gpus=8", r"Slurm will not start it \(Partition|Requested node configuration is not available"),
        ("cluster.setup=ls /nope", "cluster.setup failed: ls: cannot access"),
    ],
)
def test_a_job_that_starts_no_rank(user, slurm, setting, said):
    """Slurm 22.05 queues a job that is larger than its partition, and 24.11 refuses it."""
    assert re.search(said, doctor(user, *TWO_NODES, setting).only_failure("job"))
    until(lambda: not slurm.queued(), 10)


def test_a_node_without_the_python(user):
    text = doctor(user, *TWO_NODES, on_second_node(user, "RL_PYTHON=/nope/python")).only_failure("Python")
    assert text.startswith("on n2: ") and "cluster.python=/nope/python: not found" in text


def test_a_node_whose_python_lacks_the_packages(user):
    venv.create(user.folder / "bare")
    printed = doctor(user, *TWO_NODES, on_second_node(user, f"RL_PYTHON={user.folder}/bare/bin/python"))
    assert printed.only_failure("packages").startswith(f"on n2: {user.folder}/bare/bin/python lacks vllm, megatron")
    assert "Traceback" not in user.logs()


def test_nodes_that_lose_sight_of_the_run_directory(user):
    printed = doctor(user, *TWO_NODES, 'cluster.setup=rm "$RL_RUN_DIR/config.yaml"', "gpus=1")
    assert "set runs_dir to a folder that all nodes share" in printed.only_failure("nodes' folder")


def test_a_gpu_profile_never_passes_without_gpus(user):
    printed = doctor(user, "cluster=gb200", "gpus=1", "cluster.env.CUDA_VISIBLE_DEVICES=", "cluster.env.CC=/nope/cc")
    assert {"compiler", "GPUs"} <= set(printed.having("fail")) and printed.verdicts["packages"] == "pass"
    assert "sees 0 GPU(s)" in printed.texts["GPUs"] and "CC=/nope/cc is no program" in printed.texts["compiler"]
    assert printed.having("not run") == EVERY[EVERY.index("collectives") :]


def test_the_hub_and_its_cache_are_checked_on_each_node_and_do_not_stop_the_job(user):
    (user.folder / "file").touch()
    second = f"export HF_HUB_CACHE={user.folder}/file/hub HF_ENDPOINT=http://127.0.0.1:$CLOSED_PORT"
    with closed_port() as port:
        broken = (on_second_node(user, second), f"cluster.env.CLOSED_PORT={port}", without_engines(user))
        printed = doctor(user, *TWO_NODES, *broken, "name=check")
    assert (printed.having("warning"), printed.having("fail")) == (["hub cache", "hub"], ["engines"]), printed.texts
    assert printed.texts["hub cache"].startswith(f"on n2: {user.folder}/file/hub cannot be written")
    assert printed.texts["hub"].startswith("on n2: ") and "cluster.offline=true" in printed.texts["hub"]
    assert len(printed.hub_requests) == 1 and not list((user.folder / "hub").iterdir())
    assert "there is no vLLM here" in printed.texts["engines"]
    assert "no block topology" in printed.texts["racks"] and "cannot be spread over racks" in printed.notices
    assert yaml.safe_load((user.folder / "runs/check/config.yaml").read_text())["rollout"]["tp"] == 2


@pytest.mark.parametrize(
    ("number", "state", "setting"),
    [
        (signal.SIGINT, "PENDING", "cluster.sbatch.hold=true"),
        (signal.SIGINT, "RUNNING", "cluster.requeue=false"),
        (signal.SIGHUP, "RUNNING", "cluster.requeue=true"),
    ],
)
def test_an_interrupt_leaves_no_job(user, slurm, number, state, setting):
    with running(user, on_second_node(user, f"touch {user.folder}/stalled; sleep 1000"), setting) as process:
        until(lambda: slurm.queued() and (state == "PENDING" or (user.folder / "stalled").exists()))
        process.send_signal(number)
        assert "Traceback" not in process.communicate(timeout=120)[1]
    assert (process.returncode, slurm.queued()) == (130, [])


def test_an_interrupt_that_ends_sbatch_leaves_no_job(user, slurm):
    user.on_path("sbatch", 'PATH=${PATH#*:} sbatch "$@" >/dev/null; kill -INT $PPID $$')
    user("doctor", *TWO_NODES, "cluster.segment=0", "cluster.sbatch.hold=true", code=130)
    assert not slurm.queued() and slurm("squeue", "-h", "--states=cancelled", "-o", "%Z").count(str(user.folder)) == 1


def test_a_job_that_someone_cancels_is_a_failure(user, slurm):
    with running(user, "cluster.sbatch.hold=true") as process:
        slurm("scancel", *until(slurm.queued))
        assert "it was cancelled" in Printed(process.communicate(timeout=120)[0]).only_failure("job")
    assert process.returncode == 1
