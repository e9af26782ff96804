"""The line that a step prints, and the diagnosis of the metrics that the real loop writes."""

import pytest

from launcher.runs import Run, diagnosis
from tests.support.scripted import SETTINGS, ScriptedRun, one_rank, share_of_threes
from trainer.config import Config
from trainer.core import schema
from trainer.core.errors import NoSignalError
from trainer.tracking.console import headline

__all__ = ["one_rank"]  # importing the fixture applies it to every test here

OWN = {"reward": "mine.py:score"}
STEP = {"train/reward": 0, "train/loss": 0, "train/response_tokens": 18 * 128, "train/truncated_share": 0.98}
STEP |= {"train/entropy": 1.234, "train/prob_error": 1, "time/step": 66.3}
EVALUATION = {"eval/reward": 0.56, "eval/accuracy": 1}


def line(metrics, settings=()):
    return headline(schema.validate(Config, SETTINGS | dict(settings)), metrics)


def test_the_line_shows_length_truncation_and_entropy():
    expected = "train/reward 0.000  train/loss 0.0000  length 128  truncated 98%  entropy 1.23  train/prob_error 1.0000"
    assert line(STEP) == f"{expected}  time/step 66.3"
    assert "length 192 " in line(STEP | {"train/prompts": 2})
    assert "length 7 " in line(STEP | {"train/response_length": 7})
    assert line({"train/loss": 2, "eval/loss": float("nan")}) == "train/loss 2.0000  eval/loss nan"


def test_the_line_shows_an_accuracy_only_if_the_reward_can_tell():
    assert line(EVALUATION) == "eval/accuracy 1.000"
    assert line(EVALUATION, OWN) == line(EVALUATION, {"reward_kwargs": {"wrong": 0.1}}) == "eval/reward 0.560"
    assert line(EVALUATION | {"eval/reward/acc": 1}, OWN) == "eval/reward 0.560  eval/accuracy 1.000"


@pytest.mark.parametrize(
    ("reward", "changes", "expected"),
    [
        (share_of_threes, {"train.steps": 24}, []),
        (lambda row, reply: float(len(reply) > 4), {"rollout.max_new_tokens": 1}, ["truncated", "equal_rewards"]),
        (lambda row, reply: 0.7, {}, ["equal_rewards"]),
        (lambda row, reply: None if row % 3 else len(reply) / 100, {}, ["reward_faults"]),
        (share_of_threes, {"train.lr": 0}, ["zero_lr"]),
    ],
    ids=["learns", "cut off", "constant", "faults", "no learning rate"],
)
def test_the_loops_own_metrics_are_diagnosed(tmp_path, capsys, reward, changes, expected):
    run = ScriptedRun(tmp_path / "run", OWN | {"train.steps": 6, "checkpoint.every_steps": 0} | changes, reward)
    assert run.attempt()
    assert capsys.readouterr().out.count("%  entropy ") == run.config.train.steps
    path, said = run.dir / "metrics.jsonl", []
    rows = path.read_text().splitlines(keepends=True)
    for count in range(len(rows) + 1):
        path.write_text("".join(rows[:count]))
        said += [finding.cause for finding in diagnosis.diagnose(Run(run.dir), run.config).findings]
    assert set(said) == set(expected)


def test_dynamic_sampling_that_finds_nothing_names_the_length_limit_and_calls_nothing_right(tmp_path):
    changes = OWN | {"algorithm.dynamic_sampling": True, "algorithm.max_rounds": 2, "rollout.max_new_tokens": 1}
    with pytest.raises(NoSignalError, match=r"6 had only rewards above 0.*max_new_tokens=1, because \d+% of the resp"):
        ScriptedRun(tmp_path / "run", changes, lambda row, reply: 0.1).attempt()
