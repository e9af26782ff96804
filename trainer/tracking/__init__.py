"""Reports a run's metrics and samples to every logger."""

import pkgutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from trainer.config import Config
from trainer.records import metrics
from trainer.records.samples import Record
from trainer.runtime.monitor import Monitor
from trainer.tracking.base import Ending, Logger, Start
from trainer.tracking.jsonl import read_history

if TYPE_CHECKING:  # they import torch, which the uploader's process does without
    from trainer.batch.state import TrainState
    from trainer.runtime.distributed import ControlGroup

# To add a logger, write a subclass of `Logger` and list it here. Only rank 0 imports it.
LOGGERS = [
    "trainer.tracking.jsonl:JsonlLogger",
    "trainer.tracking.tensorboard:TensorBoardLogger",
    "trainer.tracking.console:ConsoleLogger",
    "trainer.tracking.reward_files:RewardFilesLogger",
    # These two read what JsonlLogger writes, so they start after it.
    "trainer.tracking.uploading:WandbLogger",
    "trainer.tracking.uploading:MlflowLogger",
]


@dataclass
class Usage:
    """What a placement has measured, beside the phases of the training ranks."""

    memory_bytes: dict[str, int] = field(default_factory=dict)  # by phase
    overlapped_seconds: dict[str, float] = field(default_factory=dict)  # by phase, on ranks that only generate


class Tracker:
    """Passes metrics and samples to the loggers, which exist only on rank 0."""

    def __init__(self, config: Config, state: "TrainState", world: "ControlGroup", monitor: Monitor) -> None:
        """Start the loggers. Steps after `state` were lost with an attempt, so they learn which steps still count."""
        self._world, self._monitor = world, monitor
        self._final_step = 0 if config.eval.only else config.train.steps
        self._complete = state.has_begun and state.step >= self._final_step
        self._loggers: list[Logger] = []
        if monitor.attempt.rank == 0:
            last = state.step if state.has_begun else -1
            start = Start(config, monitor.attempt, read_history(config, last), last, state.batch.rounds)
            self._loggers = [pkgutil.resolve_name(logger)(start) for logger in LOGGERS]

    def log(self, step: int, values: Mapping[str, float]) -> None:
        row = dict(sorted(values.items())) | {"time/unix": time.time()}
        self._complete = step >= self._final_step
        for logger in self._loggers:
            logger.log(step, row)

    def log_samples(self, kind: str, step: int, records: Sequence[Record]) -> None:
        for logger in self._loggers if records else ():
            logger.log_samples(kind, step, records)

    def log_step(self, state: "TrainState", values: Mapping[str, float], usage: Usage, flops_per_second: float) -> None:
        """Log the metrics of the step in progress together with its times and memory. This is collective."""
        seconds, ranks = self._monitor.seconds, self._monitor.attempt.ranks
        times = metrics.of_time(seconds, ranks)
        times |= metrics.of_speed(state.batch.sums, times, ranks, self._world.size, flops_per_second)
        times |= {f"time/{phase}": value for phase, value in usage.overlapped_seconds.items()}
        state.gpu_seconds += times["time/gpu_seconds"]
        most = self._world.max(list(usage.memory_bytes.values()))
        peaks = {phase: used / 2**30 for phase, used in zip(usage.memory_bytes, most, strict=True)}
        times |= {"time/peak_gib": max(peaks.values()), "time/total_gpu_seconds": state.gpu_seconds}
        self.log(state.step + 1, {**values, **times})
        # `report` reads this line from the log.
        shown = [f"{phase} {times.get(f'time/{phase}', 0):.1f} s {peak:.2f} GiB" for phase, peak in peaks.items()]
        self._monitor.attempt.log(f"phases: {', '.join(shown)}")

    def close(self, ending: Ending | None = None) -> None:
        """Close the loggers. Without `ending`, the run has completed if it has logged its last step."""
        ending = ending or ("completed" if self._complete else "stopped" if self._monitor.stop_requested else "failed")
        for logger in self._loggers:
            logger.end(ending)
        for logger in self._loggers:
            logger.close()
