"""One-step-off across two nodes, with a real preemption."""

import pytest

from tests import tiny
from tests.cluster import causes
from tests.jobs import chaos
from tests.jobs.test_unbroken import Victim

LEARNS = ("rollout.gpus=1", "algorithm.samples_per_prompt=8", "algorithm.kl_coef=0", "train.schedule=constant")


@pytest.mark.full
def test_it_learns_overlaps_and_equals_its_unbroken_twin(slurm, user, model):
    settings = (*LEARNS, *tiny.overrides({"rollout": {"max_new_tokens": 4}, "train": {"lr": 5e-3, "steps": 24}}))
    whole = user.submit(*chaos.settings(user.folder, model, 24), *settings, "--wait")
    rows = whole.metrics()[1:]
    assert rows[0]["train/reward"] < 0.45 and rows[-1]["train/reward"] > 0.9
    own = ("handover", "save", "train", "wait", "handback", "check", "evaluate")
    for row in rows[:-1]:  # the generators' seconds lie within the trainers'
        assert row["time/generate"] > 0 and abs(row["time/step"] - sum(row.get(f"time/{n}", 0) for n in own)) < 1e-6

    victim = Victim(user, slurm, model, *settings)
    slurm("scontrol", "release", victim.run.job_id)
    victim.preempt()
    victim.gate.unlink()
    assert causes(victim.run.end()) == ["preempted", "completed"] and "continuing from" in victim.run.log(2)
    chaos.assert_same(victim.run, whole)
