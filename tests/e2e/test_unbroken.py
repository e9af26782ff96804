"""A training run that is hit by everything equals one that is left alone."""

import json
import signal

import pytest

from tests.support import chaos
from tests.support.chaos import STEPS, Victim
from tests.support.cluster import User, causes


@pytest.fixture(scope="module")
def unbroken(shared_cluster, model, tmp_path_factory):
    user = User(tmp_path_factory.mktemp("unbroken"), shared_cluster)
    return user.submit(*chaos.settings(user.folder, model, STEPS), "--wait")


def test_preemption_a_killed_rank_a_hang_and_a_failed_node(slurm, user, model, unbroken):
    victim = Victim(user, slurm, model, "cluster.partition=cancel", "watchdog.minutes=0.3", "retry.crashes=1")
    run = victim.run
    (user.folder / "reward.py").write_text("raise SystemExit('edited while the job waited')")
    slurm("scontrol", "release", run.job_id)
    victim.preempt()
    victim.held()
    assert chaos.signal_rank(run, 1)
    victim.move_on()
    victim.held()
    assert chaos.signal_rank(run, 0, signal.SIGSTOP)
    victim.move_on()
    victim.held()
    with slurm.down("n2"):
        victim.move_on(steps=STEPS)
        status = run.end()

    assert causes(status) == ["preempted", "crash", "hang", "node_failure", "completed"]
    assert [status["attempts"][index]["failure"]["rank"] for index in (1, 2)] == [1, 0]
    assert "saved step-000002+1" in run.log(1)  # the round that had been generated
    chaos.assert_same(run, unbroken)
    assert sum(attempt["steps_gained"] for attempt in status["attempts"]) == STEPS
    assert 0 < status["kept_share"] < unbroken.status()["kept_share"] < 1
    assert sorted(path.name for path in (run.folder / "checkpoints").iterdir()) == ["step-000016", "step-000018"]


@pytest.mark.full
@pytest.mark.idle
def test_the_other_preemption_modes_and_the_time_limit(slurm, user, model, unbroken):
    victim = Victim(user, slurm, model, "time=2", "retry.crashes=0", "scoring.timeout_seconds=600")
    slurm("scontrol", "release", victim.run.job_id)
    victim.preempt(then="requeue-grace")
    victim.preempt(then="cancel-grace")
    victim.preempt()
    victim.held()
    victim.move_on(steps=STEPS)
    assert causes(victim.run.end()) == ["preempted"] * 3 + ["time_limit", "completed"]
    chaos.assert_same(victim.run, unbroken)


@pytest.mark.full
@pytest.mark.idle
def test_without_requeue_and_with_a_slow_start_the_deadline_is_slurms(slurm, user, model, unbroken):
    # The script's own warning is as late as it can be, so only the trainer's deadline can save the work.
    slow = ("cluster.setup=((RL_ATTEMPT > 1)) || sleep 60", "cluster.signal_seconds=1", "scoring.timeout_seconds=600")
    victim = Victim(user, slurm, model, "time=3", "cluster.requeue=false", *slow)
    slurm("scontrol", "release", victim.run.job_id)
    victim.held()
    victim.move_on()
    victim.preempt()
    victim.gate.unlink()
    assert causes(victim.run.end()) == ["time_limit", "preempted", "completed"]
    assert "the time limit is near" in victim.run.log(1) and "saved step-000002+1" in victim.run.log(1)
    chaos.assert_same(victim.run, unbroken)


def test_resume_refuses_by_name_what_would_change_the_past(unbroken):
    user = unbroken.user
    assert "is complete" in user("resume", unbroken.name, code=2).stderr
    refusals = {"train.lr=1": "train.lr=1.0: the run has trained with 0.003", "train.steps=30": "cosine schedule"}
    for change, error in (refusals | {"data.train=eval.jsonl": "its content has changed"}).items():
        assert error in user("resume", unbroken.name, change, code=2).stderr


@pytest.mark.full
def test_a_fork_starts_at_the_checkpoint_with_any_settings(unbroken):
    user = unbroken.user
    assert "choose step 16 or 18" in user("submit", f"from={unbroken.name}@3", code=2).stderr
    fork = user.submit(f"from={unbroken.name}@16", "gpus=1", "train.lr=1e-4", "train.schedule=constant", "--wait")
    ours, theirs = fork.metrics(), unbroken.metrics()
    assert ours[:17] == theirs[:17] and [row["train/lr"] for row in ours[17:]] == [1e-4] * 2
    assert ours[17]["train/reward"] == theirs[17]["train/reward"]  # the same weights, prompts and seeds

    # More steps on more ranks, with a mended reward.
    (user.folder / "reward.py").write_text("def compute_score(**arguments): return 0.25")
    assert "add --refresh-code to use the new ones" in user("resume", fork.name, "train.steps=19", "--dry-run").stderr
    user("resume", fork.name, "train.steps=19", "gpus=2", "--refresh-code", "--wait")
    assert fork.metrics()[:19] == ours and fork.metrics()[19]["train/reward"] == 0.25
    assert json.loads((fork.folder / "run.json").read_text())["history"][-1]["refresh_code"] is True
