"""The geometry of a report's curves and timelines. The template draws them."""

import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter

from launcher.commands.report.curves import Curve, Panel
from launcher.commands.report.facts import Points
from launcher.runs.attempts import AttemptStatus

LEFT, RIGHT, TOP, BOTTOM = 58, 345, 10, 170
MAX_DOTS = 40
COLUMNS = 300  # a long curve keeps two points in each of this many columns, which are about a pixel wide


@dataclass(frozen=True)
class Line:
    """One curve in a chart."""

    curve: Curve
    points: list[tuple[float, float, str]]  # x, y and the tooltip
    band: list[tuple[float, float]]  # the outline of the seeds' range

    @property
    def dotted(self) -> bool:
        return len(self.points) <= MAX_DOTS


@dataclass(frozen=True)
class Chart:
    """One panel's curves and axis ticks, in SVG coordinates."""

    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    forks: list[float]


def thinned(points: Points) -> Points:
    """Return a long curve's first and last points, and the lowest and highest of each column, so no spike is lost."""
    if len(points) <= 2 * COLUMNS:
        return points
    first, span = points[0][0], points[-1][0] - points[0][0] + 1
    kept = {points[0], points[-1]}
    for _, group in itertools.groupby(points, lambda point: (point[0] - first) * COLUMNS // span):
        column = list(group)
        kept |= {min(column, key=itemgetter(1)), max(column, key=itemgetter(1))}
    return sorted(kept)


def _outline(band: Sequence[tuple[int, float, float]]) -> Points:
    """Return a band's upper edge and then its lower edge backwards, with the extremes of at most `COLUMNS` parts."""
    parts = list(itertools.batched(band, max(math.ceil(len(band) / COLUMNS), 1)))
    upper = [max(((step, high) for step, _, high in part), key=itemgetter(1)) for part in parts]
    lower = [min(((step, low) for step, low, _ in part), key=itemgetter(1)) for part in parts]
    return upper + lower[::-1]


def draw(panel: Panel) -> Chart:
    """Return a panel's geometry. The axis of a share of the responses always runs from 0 to 100%."""
    series = [(curve, thinned(curve.points), _outline(curve.band)) for curve in panel.curves]
    steps, values = zip(*(point for _, points, band in series for point in points + band), strict=True)
    x_values = ticks(min(steps), max(*steps, min(steps) + 1), min_gap=1)
    is_share, is_count = panel.metric.endswith("_share"), panel.metric.endswith(("/reward_faults", "/prompts"))
    if panel.metric.endswith(("/truncated_share", "/zero_advantage_share")) or not any(values):
        values += (0, 1)
    low, high = min(*values, 0) if is_share or is_count else min(values), max(values)
    y_values = ticks(low, high, min_gap=max(abs(low) * 1e-4, abs(high) * 1e-4, is_count))

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (step - x_values[0]) / (x_values[-1] - x_values[0]), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - y_values[0]) / (y_values[-1] - y_values[0]), 1)

    lines = [
        Line(
            curve,
            [(x(step), y(value), f"step {step}: {value:.6g}") for step, value in points],
            [(x(step), y(value)) for step, value in band],
        )
        for curve, points, band in series
    ]
    x_ticks = [(x(tick), f"{tick:.0f}") for tick in x_values]
    y_ticks = [(y(tick), f"{100 * tick:.6g}%" if is_share else f"{tick:.6g}") for tick in y_values]
    return Chart(lines, x_ticks, y_ticks, [x(step) for step in panel.forks if x_values[0] <= step <= x_values[-1]])


def ticks(low: float, high: float, *, min_gap: float) -> list[float]:
    """Return round numbers, at least `min_gap` apart, whose range covers `low` to `high`."""
    if high - low < 1e-300:
        margin = abs(low) / 10 + (abs(low) < 1e-290)
        low, high = low - margin, high + margin
    rough = max(high / 5 - low / 5, min_gap)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= rough)
    first = math.floor(low / gap)
    return [index * gap for index in range(first, max(math.ceil(high / gap), first + 1) + 1)]


@dataclass(frozen=True)
class Span:
    """One attempt's bar on the timeline."""

    attempt: AttemptStatus
    left: float  # in per cent of the time from the first attempt's start to the last one's end
    width: float


def timeline(attempts: Sequence[AttemptStatus]) -> list[Span]:
    """Return each attempt's position and width on the timeline."""
    ends = [attempt.end or time.time() for attempt in attempts]
    start = min((attempt.start for attempt in attempts), default=0)
    percent = max(max(ends, default=0) - start, 1) / 100
    return [
        Span(attempt, round((attempt.start - start) / percent, 2), round(max(end - attempt.start, 0) / percent, 2))
        for attempt, end in zip(attempts, ends, strict=True)
    ]
