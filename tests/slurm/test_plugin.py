"""Existing submitit programs under `cluster="profile"`."""

import os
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
