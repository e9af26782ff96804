"""One-step-off across two nodes, with a real preemption."""

import pytest

from tests.support import chaos, tiny
from tests.support.chaos import Victim
from tests.support.cluster import causes

LEARNS = ("rollout.gpus=1", "algorithm.samples_per_prompt=8", "algorithm.kl_coef=0", "train.schedule=constant")
GENERATING = ("generate", "score")


@pytest.mark.full
def test_it_learns_overlaps_and_equals_its_unbroken_twin(slurm, user, model):
    settings = (*LEARNS, *tiny.overrides({"rollout": {"max_new_tokens": 4}, "train": {"lr": 5e-3, "steps": 24}}))
    whole = user.submit(*chaos.settings(user.folder, model, 24), *settings, "--wait")
    rows = whole.metrics()[1:]
    assert rows[0]["train/reward"] < 0.45 and rows[-1]["train/reward"] > 0.9
    # In turns, the trainers would wait for as long as the generators work. They do so only for the first batch.
    waited, worked = (sum(row[f"time/{n}"] for row in rows[1:-1] for n in names) for names in (["wait"], GENERATING))
    assert 0 < waited < worked

    victim = Victim(user, slurm, model, *settings)
    slurm("scontrol", "release", victim.run.job_id)
    victim.preempt()
    victim.gate.unlink()
    assert causes(victim.run.end()) == ["preempted", "completed"] and "continuing from" in victim.run.log(2)
    chaos.assert_same(victim.run, whole)
