"""Writes `metrics.jsonl` and `samples/`, which are the run's record."""

import json
import math
import os
from collections.abc import Mapping, Sequence

from trainer.config import Config
from trainer.core import files
from trainer.records import samples
from trainer.records.samples import Record
from trainer.tracking.base import Logger, Start

METRICS_FILE = "metrics.jsonl"


def read_history(config: Config, last_step: int) -> list[tuple[int, Mapping[str, float]]]:
    """Return each step that the run has logged, up to `last_step`, with its metrics."""
    rows = (row for row in files.with_steps(files.read_rows(config.run_dir / METRICS_FILE)) if row["step"] <= last_step)
    return [
        (row.pop("step"), {name: math.nan if value is None else value for name, value in row.items()}) for row in rows
    ]


def _line(step: int, metrics: Mapping[str, float]) -> str:
    """Return a row of `metrics.jsonl`. JSON has no NaN, so a value that is not finite is written as null."""
    row = {"step": step} | {name: value if math.isfinite(value) else None for name, value in metrics.items()}
    return json.dumps(row) + "\n"


class JsonlLogger(Logger):
    def __init__(self, start: Start) -> None:
        self._config, self._metrics = start.config, start.config.run_dir / METRICS_FILE
        files.write_atomic(self._metrics, "".join(_line(step, metrics) for step, metrics in start.history))
        (folder := start.config.run_dir / samples.FOLDER).mkdir(exist_ok=True)
        first_lost = {"train": (start.last_step + 1, start.finished_rounds), "eval": (start.last_step + 1, 0)}
        for path in folder.iterdir():
            name = samples.FILE_NAME.fullmatch(path.name)
            if name and (int(name["step"]), int(name["round"] or 0)) >= first_lost[name["kind"]]:
                path.unlink()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        with self._metrics.open("a") as stream:
            stream.write(_line(step, metrics))
            stream.flush()
            os.fsync(stream.fileno())

    def log_samples(self, kind: str, step: int, records: Sequence[Record]) -> None:
        if self._config.log.samples != "all":  # otherwise each rank has written its own
            samples.write(samples.path(self._config.run_dir, kind, step), records)
