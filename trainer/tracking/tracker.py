"""What a run reports: `metrics.jsonl`, TensorBoard, `samples/` and its progress. Rank 0 writes them."""

import json
import math
import os
import re
import statistics
import time
from collections.abc import Sequence
from typing import Any

from tensorboardX import SummaryWriter

from trainer.batch.state import State
from trainer.config import Config
from trainer.core import files
from trainer.core.attempt import Attempt

SAMPLE_FILE = re.compile(r"(train|eval)-(\d+)\.jsonl")
HEADLINE = {
    "train/reward": ".3f",
    "eval/accuracy": ".3f",
    "train/loss": ".4f",
    "eval/loss": ".4f",
    "train/prob_error": ".4f",
    "time/step": ".1f",
}


class Journal:
    def __init__(self, config: Config, attempt: Attempt, state: State, resumed: bool) -> None:
        """Steps after `state` were lost with an attempt and will be done again, so their records go."""
        self._config = config
        self._attempt = attempt
        self._sampler = -config.generators % attempt.ranks  # the first rank that generates
        self._first_step = state.step
        self._metrics = config.run_dir / "metrics.jsonl"
        self._samples = config.run_dir / "samples"
        self._rows: list[dict[str, Any]] = []
        if attempt.rank:
            return
        last = state.step if resumed else -1
        rows = [row for row in files.read_rows(self._metrics) if row["step"] <= last]
        files.write_atomic(self._metrics, "".join(json.dumps(row) + "\n" for row in rows))
        self._samples.mkdir(exist_ok=True)
        scored = state.underway.rounds > 0
        newest = {"train": last + scored, "eval": last}
        for path in self._samples.iterdir():
            if (match := SAMPLE_FILE.fullmatch(path.name)) and int(match[2]) > newest[match[1]]:
                path.unlink()
        # Event files cannot be cut short, so they are written anew. `purge_step` tells a TensorBoard that is open.
        board = config.run_dir / "tensorboard"
        for path in board.glob("events.out.tfevents.*"):
            path.unlink()
        self._board = SummaryWriter(str(board), purge_step=0, filename_suffix=f".{os.getpid()}")
        for row in rows:
            self._plot(row)
        self._report(state.step)

    def step(self, step: int, metrics: dict[str, float]) -> None:
        if self._attempt.rank:
            return
        # JSON has no NaN, and readers of this file should not need a lenient parser.
        row = {"step": step} | {key: value if math.isfinite(value) else None for key, value in sorted(metrics.items())}
        row["time/unix"] = time.time()
        with self._metrics.open("a") as stream:
            stream.write(json.dumps(row) + "\n")
            stream.flush()
            os.fsync(stream.fileno())
        self._plot(row)
        self._report(step)
        shown = "  ".join(f"{key} {metrics[key]:{form}}" for key, form in HEADLINE.items() if key in metrics)
        total = "" if self._config.eval.only else f"/{self._config.train.steps}"
        self._attempt.say(f"step {step}{total}  {shown}")

    def samples(self, kind: str, step: int, records: Sequence[dict[str, Any]]) -> None:
        if records and self._attempt.rank == self._sampler:
            lines = (json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records)
            files.write_atomic(self._samples / f"{kind}-{step:06}.jsonl", "".join(lines))

    def close(self) -> None:
        if self._attempt.rank == 0:
            self._board.close()

    def _plot(self, row: dict[str, Any]) -> None:
        self._rows = [*self._rows[-19:], row]
        for key, value in row.items():
            if key not in ("step", "time/unix") and value is not None:
                self._board.add_scalar(key, value, row["step"], walltime=row["time/unix"])
        self._board.flush()

    def _report(self, step: int) -> None:
        progress: dict[str, Any] = {"first_step": self._first_step, "step": step}
        if trained := [row for row in self._rows if "train/loss" in row]:
            pace = statistics.fmean(row["time/step"] for row in trained)
            progress["seconds_left"] = pace * (self._config.train.steps - step)
        self._attempt.note("progress", **progress)
