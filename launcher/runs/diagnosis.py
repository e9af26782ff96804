"""Says why a run does not learn, from its metrics. `status`, `--follow` and `report` all show this diagnosis.

docs/not-learning.md lists the causes and their thresholds.
"""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from launcher.runs import Run, causes, history, trend
from launcher.runs.causes import Explanation
from launcher.runs.window import Window
from trainer.config import Config

FEWEST_STEPS, SOME_STEPS, MANY_STEPS = 3, 5, 20


@dataclass(frozen=True)
class Finding:
    """One reason why a run does not learn. `status --json` prints these fields."""

    cause: str
    share: float  # of the responses, tokens or updates that the cause affects
    first_step: int
    last_step: int
    message: str
    remedy: str


class Diagnosis(NamedTuple):
    """The causes that were found, or if there is none, a sentence on the course of the reward."""

    findings: list[Finding]
    summary: str
    learned: bool = False  # the reward is well above that of the first steps


class Rule(NamedTuple):
    """A possible cause. The longer it has lasted, the smaller the share that it needs to be named."""

    share: Callable[[Window], float]
    limits: tuple[float, float, float]  # after `FEWEST_STEPS`, `SOME_STEPS` and `MANY_STEPS`
    explain: Callable[[Window, str], Explanation | None]  # None if the other metrics speak against it
    certain: bool = False  # it stops learning whatever the reward does
    normal_at_top: bool = False  # a run that has learned its task shows it too

    def limit(self, steps: int) -> float:
        return self.limits[(steps >= SOME_STEPS) + (steps >= MANY_STEPS)]


def _cut_off(window: Window, run: str) -> Explanation | None:
    """Blame a limit only if the responses that reach it earn little or are masked, and not too early."""
    share, no_signal = window.cut_off(), window.without_signal()
    if not (masked := window.config.algorithm.mask_truncated) and window.cut_off_is_paid():
        return None
    # A healthy run often begins with half of its responses cut off, and needs some steps to shorten them.
    most_fail = share >= 0.8 and (masked or no_signal >= 0.5 or window.score <= 0.05)
    if len(window.rows) >= MANY_STEPS or no_signal >= 0.9 or most_fail:
        return causes.cut_off(window, run)
    return None


RULES = (
    Rule(Window.without_lr, (1, 1, 1), causes.zero_lr, certain=True),
    Rule(Window.skipped_updates, (0.9, 0.5, 0.5), causes.skipped_updates, certain=True),
    Rule(Window.faults, (0.25, 0.2, 0.1), causes.reward_faults),
    Rule(Window.cut_off, (0.8, 0.5, 0.5), _cut_off, normal_at_top=True),
    Rule(Window.without_signal, (0.98, 0.9, 0.8), causes.no_signal, normal_at_top=True),
    Rule(Window.without_signal, (0.98, 0.9, 0.8), causes.low_entropy, normal_at_top=True),
    Rule(lambda window: window.mean("train/masked_share"), (0.9, 0.5, 0.5), causes.masked),
    Rule(lambda window: window.mean("train/clipped_share"), (0.9, 0.5, 0.5), causes.clipped),
)


def diagnose(run: Run, config: Config) -> Diagnosis:
    """Return the diagnosis of a run. It reads only a bounded part of metrics.jsonl."""
    outline = history.outline(run.folder / "metrics.jsonl", MANY_STEPS)
    whole = Window(config, [row for row in outline if any(name.startswith("train/") for name in row)])
    own = Window(config, [row for row in whole.rows if row["step"] > fork_step(config)])
    if len(own.rows) < FEWEST_STEPS:
        return Diagnosis([], f"A diagnosis needs {FEWEST_STEPS} training steps.")

    def risen_from(steps: int) -> float | None:
        """A fork that goes on at its parent's level has learned what the parent has."""
        starts = (trend.risen_from(each.values("train/reward"), min(steps, len(own.rows))) for each in (own, whole))
        return next((start for start in starts if start is not None), None)

    long, short = own.last(MANY_STEPS), own.last(SOME_STEPS)
    late_start = risen_from(SOME_STEPS)
    start = risen_from(MANY_STEPS) if late_start is None else late_start
    findings, name = [], shlex.quote(run.name)
    for rule in RULES:
        # The short window notices a sudden change, which the long one would still average away.
        finding = _find(rule, long, name, learned=start is not None, strict=False)
        if finding := finding or _find(rule, short, name, learned=late_start is not None, strict=True):
            findings.append(finding)
    return Diagnosis(findings, "" if findings else _summary(long, start), start is not None)


def fork_step(config: Config) -> int:
    """Return the step after which a fork's own steps begin, or 0 for any other run."""
    step = (config.fork or "").rpartition("@")[2]
    return int(step) if step.isdecimal() else 0


def _find(rule: Rule, window: Window, run: str, *, learned: bool, strict: bool) -> Finding | None:
    """Apply a rule to a window. `learned` says that the window's reward is well above that at the run's start."""
    if not rule.certain:
        rewards = window.values("train/reward")
        if not rewards or trend.is_rising(rewards):
            return None
        stuck = window.short_of_top and len(window.rows) >= MANY_STEPS
        if learned and rule.normal_at_top and not stuck:
            return None
    limit = rule.limit(FEWEST_STEPS if strict or learned else len(window.rows))
    share, is_over = rule.share(window), rule.share(window.last(FEWEST_STEPS)) < limit / 2
    if round(share, 6) < limit or is_over or not (explanation := rule.explain(window, run)):
        return None
    first, last = (int(window.rows[index]["step"]) for index in (0, -1))
    outcome = "" if rule.certain else f" The reward did not rise (mean {window.reward:.3f})."
    message = f"In steps {first} to {last}, {explanation.fact}.{outcome}"
    return Finding(explanation.cause, share, first, last, message, explanation.remedy)


def _summary(window: Window, start: float | None) -> str:
    """Describe the reward of a run in which no cause was found."""
    if not (rewards := window.values("train/reward")):
        return "The metrics show nothing that would keep the run from learning."
    if start is not None:
        return f"The reward has risen from {start:.3f} to {window.last(min(SOME_STEPS, len(rewards) // 2)).reward:.3f}."
    if trend.is_rising(rewards):
        return f"The reward is rising, and has reached {rewards[-1]:.3f}."
    flat = f"The reward (mean {window.reward:.3f} in the last {len(rewards)} steps) has not clearly risen"
    if len(rewards) < MANY_STEPS:
        return f"{flat} yet, and the metrics show no obstacle."
    return (
        f"{flat}, and the metrics show no certain cause. The run may need more steps, or another train.lr (now "
        f"{window.config.train.lr:g})."
    )
