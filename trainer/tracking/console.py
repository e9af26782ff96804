"""Prints a line for each step, and keeps the note from which `status` shows the progress."""

import statistics
from collections import deque
from collections.abc import Mapping

from trainer.config import Config
from trainer.records import derived
from trainer.tracking.base import Logger, Start

# The figures of the printed line, with their labels and formats.
HEADLINE = {
    "train/reward": "train/reward {:.3f}",
    "train/loss": "train/loss {:.4f}",
    "train/response_length": "length {:.0f}",
    "train/truncated_share": "truncated {:.0%}",
    "train/entropy": "entropy {:.2f}",
    "train/prob_error": "train/prob_error {:.4f}",
    "eval/reward": "eval/reward {:.3f}",
    "eval/accuracy": "eval/accuracy {:.3f}",
    "eval/loss": "eval/loss {:.4f}",
    "time/step": "time/step {:.1f}",
}
RECENT_STEPS = 20  # whose mean duration predicts the time that is left


def headline(config: Config, metrics: Mapping[str, float]) -> str:
    """Return the figures of a step's line."""
    values = {**metrics, "train/response_length": derived.response_length(config, metrics)}
    if not derived.knows_correct(config, metrics):
        values["eval/accuracy"] = None
    elif all(view.reward == "math" for view in config.views):  # with only two values, its mean adds nothing
        values["eval/reward"] = None
    return "  ".join(form.format(values[name]) for name, form in HEADLINE.items() if values.get(name) is not None)


class ConsoleLogger(Logger):
    def __init__(self, start: Start) -> None:
        self._config, self._attempt, self._first_step = start.config, start.attempt, max(start.last_step, 0)
        self._durations = deque((row["time/step"] for _, row in start.history if "train/loss" in row), RECENT_STEPS)
        self._note_progress(self._first_step)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if "train/loss" in metrics:
            self._durations.append(metrics["time/step"])
        self._note_progress(step)
        total = "" if self._config.eval.only else f"/{self._config.train.steps}"
        self._attempt.say(f"step {step}{total}  {headline(self._config, metrics)}")

    def _note_progress(self, step: int) -> None:
        left = {}
        if self._durations:
            left["seconds_left"] = statistics.fmean(self._durations) * (self._config.train.steps - step)
        self._attempt.note("progress", replace=True, first_step=self._first_step, step=step, **left)
