"""A whole job with an agent and a service, under Slurm."""

import shutil

import psutil
import pytest
import yaml

from tests.support import chaos, services
from tests.support.cluster import causes
from tests.support.harness import ROOT

pytestmark = pytest.mark.full


def processes_of(run):
    return [each for each in psutil.process_iter(["environ"]) if str(run.folder) in str(each.info["environ"])]


def test_a_preempted_run_equals_an_unbroken_one_and_no_process_outlives_the_job(slurm, user, model):
    agent = shutil.copy(ROOT / "tests/support/agents/branching.py", user.folder)
    recipe = {"agent": ["python", "branching.py"], "services": {"judge": services.judge(user.folder)}}
    (user.folder / "agent.yaml").write_text(yaml.safe_dump(recipe | {"rollout": {"lock_step": True}}))
    arguments = ("recipe=agent.yaml", "train.steps=4", "train.warmup_steps=2")
    whole = user.submit(*chaos.settings(user.folder, model, 4), *arguments, "--wait")
    victim = chaos.Victim(user, slurm, model, *arguments)
    run = victim.run
    (user.folder / agent).write_text("raise SystemExit('edited while the job waited')")
    slurm("scontrol", "release", run.job_id)
    job = victim.held()
    assert len(processes_of(run)) > 4
    slurm.preempt(job)
    victim.move_on(steps=4)
    assert causes(run.end()) == ["preempted", "completed"]
    assert not services.processes(user.folder) and not processes_of(run)
    chaos.assert_same(run, whole)
    assert all(row["train/branches"] > 1 for row in run.metrics() if "train/branches" in row)
    assert "(branch 2)" in user("samples", run.name).stdout
