"""One-step-off: some ranks generate the next batch while the others train."""

import re

import pytest

from tests.support import reference, tiny
from tests.support.bare import weights_of
from tests.support.harness import record, until, when_built
from tests.support.hooks import (
    Around,
    around_learner,
    at,
    die,
    signal_self,
)
from trainer.core import files
from trainer.core.attempt import EXIT_STOPPED

AHEAD = {"rollout.gpus": 1, "train.lr": 0.01}


def overlap_and_watch():
    """Neither side goes on until the other has begun, so a run that took turns would hang."""

    @when_built
    def _(job):
        def meet(own, other, step):
            folder = job.monitor.attempt.folder
            (folder / f"{own}-{step}").touch()
            until((folder / f"{other}-{step}").exists)

        def update(original, samples, lr):
            state = job.worker.state
            if not state.batch.updates_done:
                record("steps", (weights_of(job), state.batch.samples))
                if state.step + 1 < job.config.train.steps:
                    meet("training", "generating", state.step + 1)
            return original(samples, lr)

        def collect(original, state, host):
            if state.step:
                meet("generating", "training", state.step)
            return original(state, host)

        around_learner(job, update=update)
        if job.host:
            job.host.collector = Around(job.host.collector, collect=collect)


@pytest.fixture(scope="module")
def whole(new_run):
    run = new_run(AHEAD | {"log.profile_steps": 2})
    run.go(2, hook=overlap_and_watch)
    return run


def test_each_batch_comes_from_the_weights_of_one_step_before_and_is_corrected(whole):
    steps, rows = whole.attempts[0].recorded("steps"), whole.metrics()[1:]
    models = [reference.load(whole.settings["model"]["path"], weights) for weights, _ in steps]
    for index, (_, samples) in enumerate(steps):
        drawn = [value for sample in samples for value in sample.rollout_logprobs]
        under = [[v for s in samples for v in reference.logprobs(model, s, 1.0).tolist()] for model in models]
        assert [drawn == pytest.approx(each, abs=1e-4) for each in under] == [n == max(index - 1, 0) for n in range(6)]
    assert all(1 <= row["train/prob_error"] < 1.001 for row in rows)
    assert all(row["train/lag_error"] > 1.01 and "train/capped_share" in row for row in rows[1:])


def test_both_sides_have_their_seconds_memory_and_profile(whole):
    profiles = {path.name for path in (whole.dir / "profiles").iterdir()}
    assert profiles == {"step-000002.json.gz", "step-000002-generate.json.gz"}
    line = next(line for line in whole.attempts[0].log.splitlines() if "phases: " in line)
    shown = {phase: float(used) for phase, used in re.findall(r"(\w+) [\d.]+ s ([\d.]+) GiB", line)}
    assert shown.keys() == {"handover", "generate", "train"} and min(shown.values()) > 0
    assert files.read_rows(whole.dir / "metrics.jsonl")[1]["time/peak_gib"] == pytest.approx(
        max(shown.values()), abs=0.01
    )


def test_a_stop_on_either_side_or_a_kill_changes_nothing(new_run, whole):
    run = new_run(AHEAD)
    stops = [
        (at("generate", 1, signal_self), []),
        (at("train", 2, signal_self), ["step-000001"]),  # between two updates
        (at("evaluate", 3, signal_self), ["step-000002"]),
        (at("generate", 5, signal_self), ["step-000003"]),  # while step 4 trains
    ]
    for hook, newest in stops:
        run.go(2, hook=hook, ends=EXIT_STOPPED)
        assert run.checkpoints()[-1:] == newest
    run.go(2, hook=at("train", 6, die), ends=[-9, 1])
    run.go(2)
    run.assert_equals(whole)


@pytest.mark.parametrize(
    "layout",
    [
        {"rollout.gpus": 2, "rollout.tp": 2, "train.pp": 2},
        pytest.param({"rollout.gpus": 1, "train.backend": "fsdp"}, marks=pytest.mark.full),
    ],
)
def test_each_side_has_a_layout_of_its_own(new_run, whole, layout):
    run = new_run(AHEAD | layout)
    run.go(4)
    assert run.metrics() == [pytest.approx(row, rel=2e-3, abs=1e-4) for row in whole.metrics()]


@pytest.mark.full
def test_dynamic_sampling_runs_ahead_too_and_can_give_up(new_run, dapo, tmp_path):
    run = new_run(dapo | AHEAD)
    run.go(2)
    assert [(row["train/rounds"], row["train/prompts"]) for row in run.metrics()] == [(3, 3)] * 2
    reward = tiny.make_reward(tmp_path / "reward.py", "def compute_score(**arguments): return 1")
    assert new_run(dapo | AHEAD | {"reward": reward}).go(2, ends=1).note("failure")["cause"] == "no_signal"


def block(job):
    job.monitor.timeout = 3
    until(lambda: False)


@pytest.mark.full
@pytest.mark.parametrize(("rank", "phase"), [("1", "generate"), ("0", "check")])
def test_the_watchdog_names_the_stuck_side(new_run, rank, phase):
    failure = new_run(AHEAD | {"watchdog.minutes": 0.1}).go(2, hook=at(phase, 2, block), ends=1).note("failure")
    assert (failure["cause"], failure["rank"], failure["phase"]) == ("hang", rank, phase)
