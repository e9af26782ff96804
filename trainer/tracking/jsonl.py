"""Writes `metrics.jsonl` and `samples/`, which are the run's record."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence

from trainer.config import Config
from trainer.core import files
from trainer.tracking.base import Logger, Record, Start

METRICS_FILE = "metrics.jsonl"
SAMPLE_FILE = re.compile(r"(train|eval)-(\d+)\.jsonl")


def kept_rows(config: Config, last_step: int) -> list[Record]:
    """Return the rows of metrics that the run has written, up to a step."""
    return [row for row in files.read_rows(config.run_dir / METRICS_FILE) if row["step"] <= last_step]


class JsonlLogger(Logger):
    def __init__(self, start: Start) -> None:
        self._metrics, self._samples = start.config.run_dir / METRICS_FILE, start.config.run_dir / "samples"
        files.write_atomic(self._metrics, "".join(json.dumps(row) + "\n" for row in start.rows))
        self._samples.mkdir(exist_ok=True)
        last = {"train": start.last_sampled_step, "eval": start.last_step}
        for path in self._samples.iterdir():
            if (match := SAMPLE_FILE.fullmatch(path.name)) and int(match[2]) > last[match[1]]:
                path.unlink()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        # JSON has no NaN, and readers of this file should not need a lenient parser.
        row = {"step": step} | {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with self._metrics.open("a") as stream:
            stream.write(json.dumps(row) + "\n")
            stream.flush()
            os.fsync(stream.fileno())

    def log_samples(self, kind: str, step: int, records: Sequence[Record]) -> None:
        lines = (json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records)
        files.write_atomic(self._samples / f"{kind}-{step:06}.jsonl", "".join(lines))
