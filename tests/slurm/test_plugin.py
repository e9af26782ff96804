"""Existing submitit programs under `cluster="profile"`."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import submitit

from tests.support.cluster import until


class Counter(submitit.helpers.Checkpointable):
    """Waits to be interrupted once. Only its checkpoint can tell it that it has been."""

    calls = 0

    def __call__(self, folder):
        self.calls += 1
        env = submitit.JobEnvironment()
        if self.calls == 1:
            (Path(folder) / f"ready-{env.job_id}-{env.global_rank}").touch()
            time.sleep(300)
        return self.calls, env.global_rank


@pytest.fixture
def executor(slurm, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", slurm.env["SLURM_CONF"])
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.chdir(tmp_path)
    submitit.SlurmJob.watcher.clear()  # job ids repeat between clusters
    executor = submitit.AutoExecutor(tmp_path / "jobs" / "%j", cluster="profile")
    executor.update_parameters(profile_cluster="gb200", timeout_min=5, gpus_per_node=4)
    return executor


def test_a_job_gets_the_profile_and_its_parameters(slurm, executor):
    executor.update_parameters(name="mine", gpus_per_node=2, mem_gb=1.5, cpus_per_task=3, nodes=2)
    job = executor.submit(lambda: print("hello") or (os.environ["NCCL_MNNVL_ENABLE"], os.environ["RANK"]))
    assert job.results() == [("2", "0"), ("2", "1")]
    assert "hello" in job.stdout()
    shown = slurm.job(job.job_id)
    assert (shown["JobName"], shown["MinMemoryNode"], shown["NumCPUs"]) == ("mine", "1.50G", "6")


def test_slurm_parameters_reach_slurm_and_the_tasks(slurm, executor):
    before = slurm("sbatch", "--parsable", "--hold", "-o", "/dev/null", "--wrap", "true")
    executor.update_parameters(
        gpus_per_node=0,
        slurm_gres="gpu:2",
        slurm_partition="cancel",
        slurm_job_name="theirs",
        slurm_time="0:07:00",
        slurm_ntasks_per_node=2,
        slurm_cpus_per_task=3,
        slurm_mem_per_cpu="100M",
        slurm_comment="it's",
        slurm_nodelist="n2",
        slurm_exclude="n1",
        slurm_dependency=f"afterany:{before}",
        slurm_additional_parameters={"nice": 5},
        slurm_srun_args=["--cpu-bind", "none"],
        slurm_setup=["false", "export NCCL_MNNVL_ENABLE=0 MINE=$((6 * 7))", "cat <<END", "set up", "END", "cd jobs"],
    )
    job = executor.submit(
        lambda: [Path.cwd().name, *map(os.getenv, ("MINE", "NCCL_MNNVL_ENABLE", "SLURM_CPU_BIND_TYPE"))]
    )
    assert slurm.job(job.job_id)["Dependency"] == f"afterany:{before}(unfulfilled)"
    slurm("scancel", before)
    assert job.results() == [["jobs", "42", "0", "none"]] * 2
    assert "set up\n" in job.task(0).stdout()
    shown = slurm.job(job.job_id)
    expected = {"Partition": "cancel", "JobName": "theirs", "TimeLimit": "00:07:00", "NumCPUs": "6", "Nice": "5"}
    expected |= {"MinMemoryCPU": "100M", "Comment": "it's", "NodeList": "n2", "ExcNodeList": "n1"}
    assert {name: shown[name] for name in expected} == expected and shown["TresPerNode"].endswith("gpu:2")


def test_a_program_that_uses_submitits_torch_helper_runs_unchanged(executor, tmp_path):
    """It is a process of its own, because there the plugin is loaded while the first AutoExecutor is being made."""
    python = tmp_path / "python"
    python.write_text(f'#!/bin/bash\nCHOSEN=yes exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    program = f"""
import os, submitit
def place():
    env = submitit.helpers.TorchDistributedEnvironment().export()
    return env.rank, env.world_size, os.environ["CHOSEN"]
executor = submitit.AutoExecutor("jobs", cluster="profile", slurm_python="{python}")
executor.update_parameters(profile_cluster="gb200", gpus_per_node=2, tasks_per_node=2, cpus_per_task=1, timeout_min=5)
print(executor.submit(place).results())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=600)
    assert done.stdout == "[(0, 2, 'yes'), (1, 2, 'yes')]\n", done.stderr


def use_the_torch_helper():
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    before, devices = [os.environ[name] for name in names], os.environ.get("CUDA_VISIBLE_DEVICES")
    helper = submitit.helpers.TorchDistributedEnvironment
    socket.gethostbyname(helper().master_addr)  # the nodes' names do not resolve
    helper().export(set_cuda_visible_devices=False)
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == devices
    os.environ["RANK"] = "99"
    with pytest.raises(RuntimeError, match="RANK is already set"):
        helper().export()
    assert [os.environ[name] for name in names] == ["99", *before[1:]]
    helper().export(overwrite=True)
    assert [os.environ[name] for name in names] == before
    return [*before[:4], os.environ["CUDA_VISIBLE_DEVICES"]]


def test_the_torch_helper_agrees_with_the_script_and_keeps_its_arguments(executor):
    executor.update_parameters(nodes=2, tasks_per_node=2)
    expected = [[str(rank), "4", str(rank % 2), "2", str(rank % 2)] for rank in range(4)]
    assert executor.submit(use_the_torch_helper).results() == expected


def test_an_array_uses_the_template_too(executor):
    jobs = executor.map_array(lambda x: (x * x, os.environ["NCCL_MNNVL_ENABLE"]), range(3))
    assert [job.result() for job in jobs] == [(0, "2"), (1, "2"), (4, "2")]


def test_an_exception_is_the_result_and_is_not_retried(slurm, executor):
    executor.update_parameters(tasks_per_node=2)
    job = executor.submit(lambda: 1 / 0 if submitit.JobEnvironment().global_rank else time.sleep(300))
    with pytest.raises(submitit.core.utils.FailedJobError, match="ZeroDivisionError"):
        job.results()
    until(lambda: slurm.accounted(job.job_id) == ["FAILED"])


@pytest.mark.parametrize(
    "overrides", [{"partition": "requeue"}, {"partition": "cancel"}, {"partition": "cancel-grace"}]
)
def test_a_checkpointable_job_survives_preemption(slurm, executor, tmp_path, overrides):
    executor.update_parameters(profile_overrides=overrides, tasks_per_node=2)
    job = executor.submit(Counter(), tmp_path)
    until(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
    slurm.preempt(job.job_id)
    assert job.results() == [(2, 0), (2, 1)]


@pytest.mark.parametrize("requeue", [True, False])
def test_the_elements_of_an_array_survive_preemption(slurm, executor, tmp_path, requeue):
    executor.update_parameters(profile_overrides={"partition": "cancel", "requeue": requeue})
    jobs = executor.map_array(Counter(), [tmp_path] * 2)
    until(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
    for job in jobs:
        slurm.preempt(job.job_id)
    assert [job.result() for job in jobs] == [(2, 0)] * 2


def test_cancel_ends_a_job_and_its_successor(slurm, executor, tmp_path):
    executor.update_parameters(profile_overrides={"requeue": False})
    job = executor.submit(Counter(), tmp_path)
    until(lambda: list(tmp_path.glob("ready-*")))
    job.cancel()
    job.wait()
    until(lambda: not slurm.queued())
    assert slurm.accounted(job.job_id) == ["CANCELLED"]


def test_mistakes_are_caught_and_other_programs_are_left_alone(executor, tmp_path):
    with pytest.raises(ValueError, match="did you mean gb200"):
        executor.update_parameters(profile_cluster="gb20")
    with pytest.raises(ValueError, match=r"did you mean cluster\.partition"):
        executor.update_parameters(profile_overrides={"partiton": "x"})
    assert submitit.AutoExecutor(tmp_path).cluster == "slurm"
