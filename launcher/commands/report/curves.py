"""Chooses a report's panels and their curves: one for each run, parent, mean of seeds, data source or part."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import batched

from launcher.commands.report.facts import RESPONSE_LENGTH, Facts, Points
from launcher.runs.window import source_of

# Runs that differ only in these settings, and each have another seed, are averaged.
SEED_KEYS = ("name", "runs_dir", "seed", "time", "gates", "data.date")
LINES_PER_PANEL = 8
LARGEST_SHARED = 2  # a part with larger values gets a panel of its own, where it flattens no other
LEARNING = {
    "train/reward": "Reward",
    "train/truncated_share": "Responses cut off",
    "train/zero_advantage_share": "Responses with zero advantage",
    "train/reward_faults": "Reward faults",
    RESPONSE_LENGTH: "Tokens per response",
    "train/entropy": "Entropy",
}
EVALUATION = {
    "eval/reward": "Evaluation: reward",
    "eval/accuracy": "Evaluation: accuracy",
    "eval/loss": "Evaluation: loss",
    "eval/truncated_share": "Evaluation: responses cut off",
    "eval/response_length": "Evaluation: tokens per response",
}
TRAINING = {
    "train/loss": "Loss",
    "train/grad_norm": "Gradient norm",
    "train/lr": "Learning rate",
    "train/clipped_share": "Tokens clipped",
    "train/masked_share": "Tokens masked",
    "train/prob_error": "Mismatch between vLLM and the trainer",
    "time/step": "Seconds per step",
    "time/tokens_per_second_per_gpu": "Tokens per second per GPU",
    "time/peak_gib": "Peak memory, GiB",
}
BY_SOURCE = {
    "train/reward": "Reward by source",
    "train/prompts": "Prompts by source",
    "eval/reward": "Evaluation: reward by source",
    "eval/accuracy": "Evaluation: accuracy by source",
    "eval/loss": "Evaluation: loss by source",
}
PARTS = {
    "train/reward/": "Parts of the reward",
    "eval/reward/": "Evaluation: parts of the reward",
    "train/loss/": "Metrics of the loss",
}


@dataclass(frozen=True)
class Curve:
    """A line, and for a mean of seeds the lowest and the highest value at each of its steps."""

    label: str
    style: int
    points: Points
    band: list[tuple[int, float, float]] = field(default_factory=list)
    is_parent: bool = False


@dataclass(frozen=True)
class Panel:
    """The curves of one chart."""

    title: str
    metric: str
    curves: list[Curve]
    forks: Sequence[int] = ()  # the steps at which a run was forked
    has_legend: bool = False  # its colours stand for sources or parts, and not for runs


@dataclass(frozen=True)
class Group:
    """One run, or several that differ only in their seed."""

    runs: list[Facts]

    @property
    def label(self) -> str:
        first, *others = self.runs
        return f"{first.label} and {len(others)} more seed{'s' * (len(others) > 1)}" if others else first.label

    def curve(self, metric: str, label: str, style: int, first_step: int = 0) -> Curve:
        """Return the mean of a metric over the seeds that have reached each step."""
        if len(self.runs) == 1:
            return Curve(label, style, [point for point in self.runs[0].points(metric) if point[0] >= first_step])
        by_step = defaultdict(list)
        for step, value in (point for facts in self.runs for point in facts.points(metric) if point[0] >= first_step):
            by_step[step].append(value)
        steps = sorted(by_step.items())
        band = [(step, min(values), max(values)) for step, values in steps]
        return Curve(label, style, [(step, statistics.fmean(values)) for step, values in steps], band)

    def spread(self, metric: str) -> tuple[float, float] | None:
        """Return the mean and the standard deviation over the seeds, at the last step that all of them have."""
        series = [dict(facts.points(metric)) for facts in self.runs]
        if not (steps := set(series[0]).intersection(*series)):
            return None
        values = [each[max(steps)] for each in series]
        return statistics.fmean(values), statistics.stdev(values)


def group_seeds(runs: Sequence[Facts]) -> list[Group]:
    """Return the runs in groups. One that repeats a seed is a comparison of its own, and is not averaged."""

    def shared(facts: Facts) -> dict[str, str]:
        return {key: value for key, value in facts.flat_settings.items() if key not in SEED_KEYS}

    groups: list[Group] = []
    for facts in runs:
        for group in groups:
            seeds = [other.flat_settings.get("seed") for other in group.runs]
            if shared(group.runs[0]) == shared(facts) and facts.flat_settings.get("seed") not in seeds:
                group.runs.append(facts)
                break
        else:
            groups.append(Group([facts]))
    return groups


def panels(groups: Sequence[Group], parents: Sequence[Facts]) -> Iterator[Panel]:
    """Yield a panel for each metric that some run has, those that explain the reward first."""
    runs = [facts for group in groups for facts in group.runs]
    names = sorted({name for facts in runs for name in facts.history.names})
    evaluation = EVALUATION | {n: f"Evaluation: {n[5:]}" for n in names if re.fullmatch(r"eval/pass@(?!1$)\d+", n)}
    by_source = dict(BY_SOURCE)
    if not all(facts.knows_correct for facts in runs):
        evaluation["eval/accuracy"] = "Evaluation: share with a reward above 0"
        if any(facts.knows_correct for facts in runs):
            evaluation["eval/accuracy"] = "Evaluation: accuracy, or share with a reward above 0"
        del by_source["eval/accuracy"]
    yield from _of_runs(LEARNING | evaluation, groups, parents)
    for metric, title in by_source.items():
        section, _, leaf = metric.partition("/")
        lines = {source: n for n in names if n.startswith(f"{section}/") and (source := source_of(n, leaf))}
        if len(lines) > 1:
            yield from _overlaid(title, f"{section}/SOURCE/{leaf}", lines, groups)
    for prefix, title in PARTS.items():
        parts = {name.removeprefix(prefix): name for name in names if name.startswith(prefix)}
        large = {part: name for part, name in parts.items() if _largest(runs, name) > LARGEST_SHARED}
        yield from _overlaid(title, f"{prefix}NAME", {p: n for p, n in parts.items() if p not in large}, groups)
        yield from _of_runs({name: f"{title}: {part}" for part, name in large.items()}, groups, parents)
    yield from _of_runs(TRAINING, groups, parents)


def _largest(runs: Iterable[Facts], metric: str) -> float:
    return max((abs(value) for facts in runs for _, value in facts.points(metric)), default=0)


def _forks(groups: Iterable[Group]) -> list[int]:
    return sorted({group.runs[0].fork_step for group in groups if group.runs[0].trains} - {0})


def _of_runs(titles: Mapping[str, str], groups: Sequence[Group], parents: Sequence[Facts]) -> Iterator[Panel]:
    """Yield panels with a curve for each group. A fork's curve begins where it leaves that of its parent."""
    drawn = [*parents, *(facts for group in groups for facts in group.runs)]
    for metric, title in titles.items():
        curves = []
        for style, group in enumerate(groups):
            first = group.runs[0]
            inherited = first.fork_step if any(map(first.is_fork_of, drawn)) else 0
            last_shared = max((step for step, _ in first.points(metric) if step <= inherited), default=0)
            curves.append(group.curve(metric, group.label, style, last_shared * bool(inherited)))
        if any(curve.points for curve in curves):
            behind = [Curve(each.label, index, each.points(metric), [], True) for index, each in enumerate(parents)]
            yield Panel(title, metric, [curve for curve in behind + curves if curve.points], _forks(groups))


def _overlaid(title: str, metric: str, lines: Mapping[str, str], groups: Sequence[Group]) -> Iterator[Panel]:
    """Yield a panel for each group, with a curve for each of `lines`, which maps labels to metrics."""
    for group in groups:
        for batch in batched(lines.items(), LINES_PER_PANEL):
            curves = [group.curve(name, label, style) for style, (label, name) in enumerate(batch)]
            if curves := [curve for curve in curves if curve.points]:
                heading = f"{title}: {group.label}" if len(groups) > 1 else title
                yield Panel(heading, metric, curves, _forks([group]), has_legend=True)
