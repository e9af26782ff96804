"""The loop, dynamic sampling and resume, against a scripted engine."""

import itertools
import re
from dataclasses import replace

import pytest

from tests.support.harness import ROOT
from tests.support.scripted import ScriptedRun, one_rank, share_of_threes, watch_phases
from trainer import tracking
from trainer.core.errors import MismatchError, NoSignalError, UserError
from trainer.records import metrics

__all__ = ["one_rank"]  # importing the fixture applies it to every test here

DYNAMIC = {"algorithm.dynamic_sampling": True}


def every_third_row_varies(row, reply):
    return [1, 0, sum(map(int, reply)) % 3][row % 3]


def test_a_step_generates_scores_and_updates_and_the_policy_learns(tmp_path):
    run, phases = ScriptedRun(tmp_path / "run", {"train.steps": 12}), []
    watch_phases(trainer := run.trainer(), phases.append)
    assert run.attempt(trainer)
    step = ["generate", "handback", "score", "train", "train"]
    assert phases[:16] == ["handover", "evaluate", *step, "handover", *step, "handover", "evaluate", "handback"]
    first, *rows = run.metrics()
    assert first["eval/reward"] == 0 and rows[0]["train/reward"] < 0.3 and rows[-1]["eval/reward"] == 1
    assert [row["step"] for row in rows if "eval/reward" in row] == [2, 4, 6, 8, 10, 12]
    assert all(row["train/prob_error"] == pytest.approx(1) for row in rows)
    assert {name for name in rows[0] if name != "step"} == {
        n for n in metrics.names(run.config) if n.startswith("train/")
    }


@pytest.mark.parametrize(
    ("changes", "reward"), [({}, share_of_threes), (DYNAMIC, every_third_row_varies)], ids=["grpo", "dynamic sampling"]
)
def test_a_stop_in_any_phase_changes_nothing(tmp_path, changes, reward):
    changes, phases = changes | {"train.steps": 2}, []
    whole = ScriptedRun(tmp_path / "whole", changes, reward)
    watch_phases(trainer := whole.trainer(), phases.append)
    assert whole.attempt(trainer)
    checkpoints = set()
    for number in range(len(phases) - 3):  # the last three only save, after the last safe point
        run, count = ScriptedRun(tmp_path / str(number), changes, reward), itertools.count()
        trainer = run.trainer()
        watch_phases(
            trainer, lambda _, m=trainer.monitor, c=count, n=number: next(c) == n and setattr(m, "stop_requested", True)
        )
        assert not run.attempt(trainer), phases[: number + 1]
        checkpoints |= {path.name for path in run.dir.glob("checkpoints/*")}
        assert run.attempt()
        assert run.results() == whole.results(), phases[: number + 1]
    assert {"step-000000+2", "step-000001", "step-000001+2", "step-000001+4"} <= checkpoints


def test_an_error_in_any_phase_saves_the_last_safe_point_unless_weights_were_moving(tmp_path):
    changes, phases = {"train.steps": 2, "checkpoint.every_steps": 0}, []
    whole = ScriptedRun(tmp_path / "whole", changes)
    watch_phases(trainer := whole.trainer(), phases.append)
    assert whole.attempt(trainer)
    saved = []
    for number, phase in list(enumerate(phases))[-10:-2]:
        run, left = ScriptedRun(tmp_path / str(number), changes), itertools.count(number, -1)
        watch_phases(trainer := run.trainer(), lambda _, left=left: 1 / next(left))
        with pytest.raises(ZeroDivisionError):
            trainer.run()
        if save := trainer.prepare_last_save():
            save()
        saved.append((phase, *(path.name.removeprefix("step-00000") for path in run.dir.glob("checkpoints/*"))))
        assert run.attempt() and run.results() == whole.results(), saved
    second_step = [
        ("handover",),
        ("generate", "1"),
        ("handback",),
        ("score", "1"),
        ("train", "1+2"),
        ("train", "1+3"),
    ]
    assert saved == [*second_step, ("handover",), ("evaluate", "1+4")]


def test_nothing_is_saved_after_an_error_before_the_first_update(tmp_path):
    watch_phases(trainer := ScriptedRun(tmp_path / "crash").trainer(), lambda phase: 1 / (phase != "train"))
    with pytest.raises(ZeroDivisionError):
        trainer.run()
    assert trainer.state.has_begun and trainer.prepare_last_save() is None

    run = ScriptedRun(tmp_path / "reward", reward=lambda row, reply: None)
    trainer = run.trainer()
    trainer.placement.evaluate = lambda state, step: {"eval/reward": 0.0}  # the first failure comes in the step
    with pytest.raises(UserError, match="failed on every response"):
        run.attempt(trainer)
    assert trainer.state.has_begun and not list(run.dir.glob("checkpoints/*"))


def test_nothing_is_saved_after_an_error_inside_the_optimizer(tmp_path):
    trainer = ScriptedRun(tmp_path / "run").trainer()
    step, left = trainer.learner.policy.step, itertools.count(1, -1)
    trainer.learner.policy.step = lambda lr: 1 / next(left) and step(lr)
    with pytest.raises(ZeroDivisionError):
        trainer.run()
    assert trainer.prepare_last_save() is None


def test_dynamic_sampling_trains_only_on_groups_whose_rewards_differ(tmp_path):
    run, batches = ScriptedRun(tmp_path / "run", DYNAMIC | {"train.steps": 1}, every_third_row_varies), []
    trainer = run.trainer()
    watch_phases(trainer, lambda phase: phase == "train" and batches.append(trainer.state.batch.samples))
    assert run.attempt(trainer)
    expected = [(6 * group + index, group, index, row) for group, row in enumerate((2, 5, 8)) for index in range(6)]
    assert [(sample.id, sample.group, sample.index, sample.row) for sample in batches[0]] == expected
    row = run.metrics()[1]
    assert [row[f"train/{name}"] for name in ("rounds", "prompts", "discarded_prompts")] == [3, 3, 6]
    seeds = [request.seed for request in trainer.placement.engine.added]
    assert len(set(seeds)) == len(seeds)


def test_after_its_last_round_a_step_trains_on_the_groups_that_it_has(tmp_path):
    run = ScriptedRun(tmp_path / "run", DYNAMIC | {"algorithm.max_rounds": 2, "train.steps": 1}, every_third_row_varies)
    assert run.attempt()
    assert (run.metrics()[1]["train/rounds"], run.metrics()[1]["train/prompts"]) == (2, 2)


def test_rewards_that_never_differ_end_the_run_and_a_resume_tries_the_next_rows(tmp_path):
    def varies_from_row_6(row, reply):
        return sum(map(int, reply)) % 3 if row >= 6 else 1

    run = ScriptedRun(tmp_path / "run", DYNAMIC | {"algorithm.max_rounds": 2, "train.steps": 1}, varies_from_row_6)
    with pytest.raises(NoSignalError, match="of 6 prompts, 6 were all right"):
        run.attempt()
    assert run.attempt()
    assert (run.metrics()[1]["train/rounds"], run.metrics()[1]["train/discarded_prompts"]) == (3, 6)


def test_failed_rewards_are_counted_unless_all_fail(tmp_path):
    run = ScriptedRun(tmp_path / "some", {"train.steps": 1}, lambda row, reply: len(reply) if row else None)
    assert run.attempt() and run.metrics()[1]["train/reward_faults"] == 6
    with pytest.raises(UserError, match=r"failed on every response \(no value\)"):
        ScriptedRun(tmp_path / "all", reward=lambda row, reply: None).attempt()


def test_an_engine_that_keeps_old_weights_ends_the_run(tmp_path):
    run = ScriptedRun(tmp_path / "run", {"train.steps": 9, "train.max_prob_error": 1.01})
    trainer = run.trainer()
    initial = trainer.learner.policy.read_for_engine()
    trainer.placement.transfer.stream = lambda read, heartbeat: [("table", initial)]
    with pytest.raises(MismatchError, match="for 3 steps"):
        run.attempt(trainer)
    assert run.metrics()[-1]["step"] == 4 and (run.dir / "checkpoints/step-000004").exists()


def test_a_loss_can_report_any_metric_and_sees_samples_without_an_advantage(tmp_path):
    def nll(inputs):
        return -inputs.logprobs, dict.fromkeys(("twos", "kl", "entropy"), 2 + 0 * inputs.entropy)

    run = ScriptedRun(tmp_path / "run", {"train.steps": 1}, lambda row, reply: 1)
    trainer = run.trainer()
    trainer.learner.algorithm = replace(trainer.learner.algorithm, loss=nll, skip_zero_advantage=False)
    assert run.attempt(trainer)
    row = run.metrics()[1]
    assert [row[f"train/loss/{name}"] for name in ("twos", "kl", "entropy")] == [2, 2, 2] and row["train/entropy"] < 2
    assert row["train/zero_advantage_share"] == 1 and row["train/grad_norm"] > 0


def test_the_manuals_logger_has_each_step_once_after_steps_were_lost(tmp_path, monkeypatch):
    source = re.search(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)[1]
    (tmp_path / "rewards_csv.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    run = ScriptedRun(tmp_path / "run")
    tracking.LOGGERS.append("rewards_csv:RewardsCsvLogger")
    try:
        trainer = run.trainer()
        watch_phases(trainer, lambda phase: 1 / (trainer.state.step - 3))
        with pytest.raises(ZeroDivisionError):  # in step 4, and the newest checkpoint is that of step 2
            run.attempt(trainer)
        assert run.attempt()
    finally:
        tracking.LOGGERS.pop()
    expected = [f"{row['step']},{row['train/reward']}" for row in run.metrics()[1:]]
    assert (run.dir / "rewards.csv").read_text().splitlines() == ["step,reward", *expected] and len(expected) == 4
