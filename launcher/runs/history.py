"""Reads a run's metrics.jsonl: all of it as one compact series for each metric, or an outline of its rows."""

import contextlib
import json
import math
import os
from array import array
from collections import defaultdict
from collections.abc import Container, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from launcher.runs import lines
from trainer.core import files

MAX_LINE_BYTES = 16 << 20
NUMBER = (int, float)
LARGEST = 1e300  # sums and axes of larger values would overflow
LARGEST_IN_OUTLINE = 1e100  # the squares of larger values would
OUTLINE_SPREAD = 100

Row = dict[str, float]


class History:
    """The metrics of a run by step, at 16 bytes per value. A value that is not a finite number is kept as NaN.

    A command writes its own rows, and may repeat a step after an interruption. The later value then wins.
    """

    def __init__(self, path: Path, wanted: Container[str] | None = None) -> None:
        """Read the file, if it exists. With `wanted`, only those metrics keep their values."""
        self.names: set[str] = set()
        self.steps = range(0)  # from the lowest step to the highest
        self.damaged = 0  # the lines that are not a row of metrics
        self.first_damaged = 0
        self._series: dict[str, tuple[array[int], array[float]]] = defaultdict(lambda: (array("q"), array("d")))
        in_order = True
        for step, row in self._rows(path):
            in_order = in_order and (not self.steps or step >= self.steps.stop)
            known = self.steps or range(step, step + 1)
            self.steps = range(min(known.start, step), max(known.stop, step + 1))
            self.names.update(row)
            for name, value in row.items():
                if wanted is None or name in wanted:
                    steps, values = self._series[name]
                    steps.append(step)
                    values.append(value if isinstance(value, NUMBER) and -LARGEST < value < LARGEST else math.nan)
        if not in_order:
            for name, (steps, values) in self._series.items():
                latest = dict(zip(steps, values, strict=True))
                steps = array("q", sorted(latest))
                self._series[name] = steps, array("d", map(latest.__getitem__, steps))

    @property
    def last_step(self) -> int:
        return self.steps[-1] if self.steps else 0

    def values(self, metric: str) -> Iterator[tuple[int, float]]:
        """Yield a metric's steps in order, with its values."""
        return zip(*self._series.get(metric, ((), ())), strict=True)

    def points(self, metric: str) -> list[tuple[int, float]]:
        """Return a metric's finite values with their steps."""
        return [point for point in self.values(metric) if not math.isnan(point[1])]

    def _rows(self, path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
        if not path.exists():
            return
        with path.open("rb") as stream:
            for number, line in enumerate(lines.read(stream, MAX_LINE_BYTES), 1):
                row = parse(line)
                step = row.get("step")
                if isinstance(step, NUMBER) and abs(step) < 2**62 and step == int(step):
                    yield int(step), row
                elif line.text.strip() and (line.finished or line.cut):  # the last line may be half written
                    self.damaged, self.first_damaged = self.damaged + 1, self.first_damaged or number


def outline(path: Path, ends: int) -> list[Row]:
    """Return the first and the last `ends` rows, and `OUTLINE_SPREAD` that are spread over the file, in order.

    This takes the same time however long the run is. Damaged rows and values that are not finite are left out.
    """
    texts = []
    with contextlib.suppress(OSError), path.open("rb") as stream:
        texts += [stream.readline(files.MAX_RECORD_BYTES) for _ in range(ends)]
        size = os.fstat(stream.fileno()).st_size
        for offset in (size * part // OUTLINE_SPREAD for part in range(OUTLINE_SPREAD)):
            if offset >= stream.tell():
                stream.seek(offset)
                stream.readline(files.MAX_RECORD_BYTES)
                texts.append(stream.readline(files.MAX_RECORD_BYTES))
    rows = (
        {name: value for name, value in row.items() if isinstance(value, NUMBER) and abs(value) < LARGEST_IN_OUTLINE}
        for row in (*files.parse_rows(texts), *islice(files.last_rows(path), ends))
    )
    by_step = {row["step"]: row for row in files.with_steps(rows)}
    return [by_step[step] for step in sorted(by_step)]


def parse(line: lines.Line) -> dict[str, Any]:
    """Return the JSON object on a line, or an empty dict if the line holds anything else."""
    try:
        row = json.loads(line.text.decode(errors="replace"))
    except (ValueError, RecursionError):
        return {}
    return row if isinstance(row, dict) and not line.cut else {}
