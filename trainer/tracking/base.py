"""The interface of a logger."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from trainer.config import Config
from trainer.core.attempt import Attempt
from trainer.records.samples import Record

# How an attempt ends. One that has stopped was preempted, cancelled or out of time.
Ending = Literal["completed", "stopped", "failed"]


@dataclass(frozen=True)
class Start:
    """What a logger is told when an attempt begins.

    An attempt continues from a checkpoint, so it may repeat steps that an earlier one has already logged. A logger
    that stores its output should discard what comes after `last_step`, or write it anew from `history`.
    """

    config: Config
    attempt: Attempt
    history: Sequence[tuple[int, Mapping[str, float]]]  # the steps that still count, as `log` would be given them
    last_step: int  # the last step that will not be logged again, or -1 in a new run
    finished_rounds: int  # of generation in the step after that. Their samples will not be logged again either


class Logger:
    """Receives a run's metrics and samples on rank 0. Override the methods that you need."""

    def __init__(self, start: Start) -> None:
        pass

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Take a step's metrics, with those of its evaluation. Step 0 has only an evaluation. A value may be NaN."""

    def log_samples(self, kind: str, step: int, records: Sequence[Record]) -> None:
        """Take some responses with their prompts and rewards. `kind` is `train` or `eval`."""

    def end(self, ending: Ending) -> None:
        """Learn how the attempt ends. Every logger is told before any is closed, so that they can finish together."""

    def close(self) -> None:
        """Finish writing. It may not be called if the attempt crashes or is killed, so `log` should not buffer."""
