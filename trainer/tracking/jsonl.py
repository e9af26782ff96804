"""Writes `metrics.jsonl` and `samples/`, which are the run's record."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence

from trainer.config import Config
from trainer.core import files, secrets
from trainer.tracking.base import Logger, Record, Start

METRICS_FILE = "metrics.jsonl"
SAMPLE_FILE = re.compile(r"(train|eval)-(\d+)\.jsonl")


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
        self._metrics, self._samples = start.config.run_dir / METRICS_FILE, start.config.run_dir / "samples"
        files.write_atomic(self._metrics, "".join(_line(step, metrics) for step, metrics in start.history))
        self._samples.mkdir(exist_ok=True)
        last = {"train": start.last_sampled_step, "eval": start.last_step}
        for path in self._samples.iterdir():
            if (match := SAMPLE_FILE.fullmatch(path.name)) and int(match[2]) > last[match[1]]:
                path.unlink()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        with self._metrics.open("a") as stream:
            stream.write(_line(step, metrics))
            stream.flush()
            os.fsync(stream.fileno())

    def log_samples(self, kind: str, step: int, records: Sequence[Record]) -> None:
        lines = (json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records)
        files.write_atomic(self._samples / f"{kind}-{step:06}.jsonl", secrets.mask("".join(lines)))
