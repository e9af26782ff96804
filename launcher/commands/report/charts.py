"""The geometry of a report's curves and timelines. The template draws them."""

import itertools
import math
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter

from launcher.commands.report.facts import RESPONSE_LENGTH, Facts, Points
from launcher.runs.status import AttemptStatus

LEFT, RIGHT, TOP, BOTTOM = 58, 345, 10, 170
MAX_DOTS = 40
COLUMNS = 300  # a long curve keeps two points in each of this many columns, which are about a pixel wide
CURVES = {
    "train/reward": "Reward",
    "eval/accuracy": "Evaluation: accuracy",
    "eval/reward": "Evaluation: reward",
    "eval/loss": "Evaluation: loss",
    RESPONSE_LENGTH: "Tokens per response",
    "eval/response_length": "Evaluation: tokens per response",
    "train/prob_error": "Mismatch between vLLM and the trainer",
    "train/lr": "Learning rate",
    "train/loss": "Loss",
    "train/entropy": "Entropy",
    "train/grad_norm": "Gradient norm",
    "time/step": "Seconds per step",
    "time/tokens_per_second_per_gpu": "Tokens per second per GPU",
    "time/peak_gib": "Peak memory, GiB",
}
DERIVED = {RESPONSE_LENGTH: "train/response_tokens / responses"}


@dataclass(frozen=True)
class Line:
    """One run's curve in a chart."""

    run: int
    points: list[tuple[float, float, str]]  # x, y and the tooltip

    @property
    def dotted(self) -> bool:
        return len(self.points) <= MAX_DOTS


@dataclass(frozen=True)
class Chart:
    """One metric's curves and axis ticks, in SVG coordinates."""

    title: str
    metric: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def curves(runs: Sequence[Facts]) -> list[Chart]:
    """Return a chart for each metric that some run has: `CURVES`, pass@K, and accuracy by data source."""
    names = {name for facts in runs for name in facts.history.names}
    sources = sorted(name for name in names if name.startswith("eval/") and name[5:].endswith("/accuracy"))
    sources = [name for name in sources if "/reward/" not in name]
    titles = CURVES | {name: f"Evaluation: {name[5:].rpartition('/')[0]}" for name in sources if len(sources) > 1}
    titles |= {name: f"Evaluation: {name[5:]}" for name in sorted(names) if re.fullmatch(r"eval/pass@(?!1$)\d+", name)}
    series = {name: [thinned(facts.points(name)) for facts in runs] for name in titles}
    return [_chart(title, name, series[name]) for name, title in titles.items() if any(series[name])]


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


def _chart(title: str, metric: str, series: Sequence[Points]) -> Chart:
    steps, values = zip(*(point for points in series for point in points), strict=True)
    x_values = ticks(min(steps), max(*steps, min(steps) + 1), min_gap=1)
    y_values = ticks(min(values), max(values), min_gap=max(map(abs, values)) * 1e-4)

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (step - x_values[0]) / (x_values[-1] - x_values[0]), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - y_values[0]) / (y_values[-1] - y_values[0]), 1)

    lines = [
        Line(run, [(x(step), y(value), f"step {step}: {value:.6g}") for step, value in points])
        for run, points in enumerate(series)
        if points
    ]
    x_ticks, y_ticks = [(x(tick), f"{tick:.0f}") for tick in x_values], [(y(tick), f"{tick:.6g}") for tick in y_values]
    return Chart(title, DERIVED.get(metric, metric), lines, x_ticks, y_ticks)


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
