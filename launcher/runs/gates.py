"""A recipe's `gates:`, which are conditions on its metrics.

They are validated at submission, and judged when the run has ended.
"""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from launcher.config.gate_syntax import FUNCTIONS, OPERATORS, Gate
from launcher.runs.history import History
from trainer.core.errors import UserError
from trainer.core.files import is_number

if TYPE_CHECKING:
    from launcher.runs import Run
    from trainer.config import Config

GENERATED = ("train/prob_error", "time/generate", "time/handover", "time/handback")  # only by a step that generates
SPEED = "time/tokens_per_second_per_gpu"


def check(texts: Sequence[str], config: "Config") -> None:
    """Reject the gates that this training run could never pass, whatever it learns."""
    problems = [f"gates={text}: {problem}" for text in texts if (problem := _impossible(Gate.parse(text), config))]
    if problems:
        raise UserError("\n".join(problems))


def _impossible(gate: Gate, config: "Config") -> str | None:
    section = gate.metric.partition("/")[0]
    if section == "eval" and not config.evaluates:
        return "the run does not evaluate; set data.eval and eval.every_steps, or remove the gate"
    if problem := _unknown(gate.metric, config):
        return problem
    if gate.span and len(gate.steps(config.train.steps)) == 1 and _is_rare(gate.metric, config):
        return f"some steps draw no prompt of this source; write mean({gate.metric}, -10..last) instead"
    if gate.span and len(gate.steps(config.train.steps)) == 1 and config.rollout.partial and gate.metric in GENERATED:
        return f"with rollout.partial=true, some steps generate nothing; write max({gate.metric}, -4..last) instead"
    tail = (config.fork or "0").rpartition("@")[2]
    forked = int(tail) if tail.isdecimal() else 0
    first, last = (forked, forked) if config.eval.only else (int(section != "eval"), config.train.steps)
    steps = gate.steps(last)
    if gate.span and not first <= steps.start < steps.stop <= last + 1:
        return (
            f"the run has {gate.metric} only for steps {first} to {last}; change the gate or train.steps, or set "
            "gates=[]"
        )
    every = config.eval.every_steps
    # A fork's earlier steps were evaluated on the source run's schedule.
    if section == "eval" and steps.start > forked and last not in steps and steps[-1] // every * every not in steps:
        return f"with eval.every_steps={every}, no evaluation falls in these steps; choose a multiple of it, or `last`"
    return None


def _is_rare(metric: str, config: "Config") -> bool:
    """Return whether the metric is the reward of a source whose share of a step is less than one prompt."""
    sources = [view.origin for view in config.sources("train")]
    prompts = config.algorithm.prompts_per_step / sum(each.weight for each in sources)
    return any(metric == f"train/{each.name}/reward" and each.weight * prompts < 1 for each in sources)


def _unknown(metric: str, config: "Config") -> str | None:
    from trainer.core import schema
    from trainer.records import metrics

    known, count = metrics.names(config), config.eval.samples_per_prompt
    section, name = metric.partition("/")[0], metric.rpartition("/")[2]
    overall = f"eval/{name}" if section == "eval" else metric  # each data source has the same metrics
    sources, parts = [entry.name for entry in config.data.entries("eval")], metric.split("/")
    if section == "eval" and sources and len(parts) > 2 and parts[1] not in (*sources, "reward"):
        return f"names no source of data.eval; those are {', '.join(sources)}"
    # A reward and a loss name their own metrics.
    if overall in known or any(f"/{kind}/" in metric and f"{section}/{kind}" in known for kind in ("reward", "loss")):
        return None
    if f"{overall}@{count}" in known:
        return f"needs both the number of samples and a step; write {metric}@{count}@last"
    if re.fullmatch(r"eval/(mean|pass)@\d+", overall) and config.generates:
        return f"the run has eval.samples_per_prompt={count}; change that or the gate"
    remedy = schema.suggest(overall, sorted(known)) or "docs/metrics.md lists the metrics"
    return f"with these settings the run has no {metric}; {remedy}"


@dataclass(frozen=True)
class Verdict:
    """The result of one gate. `status --json` prints these fields."""

    gate: str
    passed: bool | None  # None until the run has ended
    value: float | None = None
    reason: str | None = None  # why there is no value

    @property
    def word(self) -> str:
        return "waiting" if self.passed is None else "passed" if self.passed else "failed"

    @property
    def finding(self) -> str | None:
        return self.reason if self.value is None else f"{self.value:.6g}"

    def __str__(self) -> str:
        return f"gate {self.word}: {self.gate}" + (f" ({self.finding})" if self.finding else "")


def judge(run: "Run", state: str) -> list[Verdict]:
    """Return a verdict on each of the run's gates, given the run's state."""
    record = run.record()
    texts, planned = record["gates"], record["steps"]
    if state in ("pending", "running"):
        return [Verdict(text, None) for text in texts]
    # A gate's text contains the name of its metric.
    history = History(run.folder / "metrics.jsonl", " ".join(texts))
    last = history.last_step
    if state != "completed" or last < (planned or 0):
        reason = f"the run stopped early, at step {last}" + (f" of {planned}" if planned else "")
        return [Verdict(text, False, reason=reason) for text in texts]
    return [_verdict(text, history) for text in texts]


def speed(history: History) -> float | None:
    """Return the mean tokens per second per GPU of the last five steps.

    The first step is left out if there are others, because it compiles and warms up.
    """
    speeds = [value for _, value in history.points(SPEED)]
    # With partial rollouts, steps of about equal size take very different times.
    mean = statistics.harmonic_mean if "train/stale_share" in history.names else statistics.fmean
    return mean((speeds[1:] or speeds)[-5:]) if speeds else None


def _verdict(text: str, history: History) -> Verdict:
    try:
        gate = Gate.parse(text)
    except ValueError:
        return Verdict(text, False, reason="the gate is damaged in run.json")
    last = history.last_step
    steps = gate.steps(last)
    values = {step: value for step, value in history.values(gate.metric) if step in steps}
    if not history.steps:
        reason = 'metrics.jsonl has no line such as {"step": 1, "loss": 0.3}'
    elif gate.metric not in (names := history.names):
        from trainer.core.schema import suggest

        reason = f"metrics.jsonl has no {gate.metric}; {suggest(gate.metric, sorted(names))}".removesuffix("; ")
    elif gate.span and not history.steps.start <= steps.start < steps.stop <= last + 1:
        reason = f"the run has only steps {history.steps.start} to {last}"
    elif not values:
        reason = f"{gate.metric} is missing at step {steps.start}" + f" to {steps.stop - 1}" * (
            steps.stop - steps.start > 1
        )
    elif broken := [step for step, value in values.items() if not is_number(value)]:
        reason = f"{gate.metric} is not a finite number at step {broken[0]}"
    else:
        value = FUNCTIONS[gate.function or "min"](list(values.values()))
        return Verdict(text, OPERATORS[gate.comparison](value, gate.limit), value)
    return Verdict(text, False, reason=reason)
