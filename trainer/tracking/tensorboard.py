"""Writes the metrics as TensorBoard events."""

import math
import os
from collections.abc import Mapping

from tensorboardX import SummaryWriter

from trainer.tracking.base import Logger, Start


class TensorBoardLogger(Logger):
    def __init__(self, start: Start) -> None:
        # Event files cannot be truncated, so they are written anew. `purge_step` tells a TensorBoard that is open.
        folder = start.config.run_dir / "tensorboard"
        for path in folder.glob("events.out.tfevents.*"):
            path.unlink()
        self._writer = SummaryWriter(str(folder), purge_step=0, filename_suffix=f".{os.getpid()}")
        for step, metrics in start.history:
            self.log(step, metrics)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            if name != "time/unix" and math.isfinite(value):
                self._writer.add_scalar(name, value, step, walltime=metrics["time/unix"])
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
