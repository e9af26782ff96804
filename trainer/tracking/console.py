"""Prints a line for each step, and keeps the note from which `status` shows the progress."""

import statistics
from collections import deque
from collections.abc import Mapping

from trainer.tracking.base import Logger, Start

# The metrics of the printed line, with their formats.
HEADLINE = {
    "train/reward": ".3f",
    "eval/accuracy": ".3f",
    "train/loss": ".4f",
    "eval/loss": ".4f",
    "train/prob_error": ".4f",
    "time/step": ".1f",
}
RECENT_STEPS = 20  # whose mean duration predicts the time that is left


class ConsoleLogger(Logger):
    def __init__(self, start: Start) -> None:
        self._config, self._attempt, self._first_step = start.config, start.attempt, max(start.last_step, 0)
        self._durations = deque((row["time/step"] for _, row in start.history if "train/loss" in row), RECENT_STEPS)
        self._note_progress(self._first_step)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if "train/loss" in metrics:
            self._durations.append(metrics["time/step"])
        self._note_progress(step)
        shown = "  ".join(f"{name} {metrics[name]:{form}}" for name, form in HEADLINE.items() if name in metrics)
        total = "" if self._config.eval.only else f"/{self._config.train.steps}"
        self._attempt.say(f"step {step}{total}  {shown}")

    def _note_progress(self, step: int) -> None:
        left = {}
        if self._durations:
            left["seconds_left"] = statistics.fmean(self._durations) * (self._config.train.steps - step)
        self._attempt.note("progress", replace=True, first_step=self._first_step, step=step, **left)
