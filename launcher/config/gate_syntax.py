"""Parses a gate: a condition on a run's metrics, such as `mean(train/reward) > 0.5`."""

import operator
import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

FUNCTIONS: dict[str, Callable[[list[float]], float]] = {
    "mean": statistics.fmean,
    "median": statistics.median,
    "min": min,
    "max": max,
}
OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
METRIC, STEP = r"([^\s(),<>=](?:[^(),<>]*?[^\s(),<>=])?)", r"(last|0|-?[1-9][0-9]{0,8})"
COMPARISON = r"([^<>]*)([<>]=?)\s*([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?)"
FORMS = "write `METRIC@STEP < 1.1`, `mean(METRIC) >= 0.5` or `max(METRIC, FIRST..LAST) < 300`"


@dataclass(frozen=True)
class Gate:
    """A parsed gate. `function` is None if it compares the metric at a single step."""

    metric: str
    function: str | None
    span: tuple[int, int] | None  # inclusive, where -1 is the last step; None means all steps
    comparison: str
    limit: float

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse a gate's text. Raises ValueError with the remedy if it is not valid."""
        if text.count("(") != text.count(")"):
            raise ValueError("has an unmatched bracket; inside `[...]`, put quotes around a gate that has a comma")
        if not (match := re.fullmatch(COMPARISON, text.strip())):
            raise ValueError(f"must end with <, <=, > or >= and a number; {FORMS}")
        left, rest = match[1].strip(), (match[2], float(match[3]))
        if at := re.fullmatch(f"{METRIC}@{STEP}", left):
            return cls(at[1], None, (_step(at[2]), _step(at[2])), *rest)
        if not (call := re.fullmatch(rf"(\w+)\s*\(\s*{METRIC}\s*(?:,\s*{STEP}\s*\.\.\s*{STEP}\s*)?\)", left)):
            raise ValueError(f"is not a gate; {FORMS}, where a step is a number, `last`, or negative from the end")
        if call[1] not in FUNCTIONS:
            raise ValueError(f"has no function `{call[1]}`; choose from {', '.join(FUNCTIONS)}")
        first, last = _step(call[3] or "0"), _step(call[4] or "last")
        if first > last and (first < 0) == (last < 0):
            raise ValueError("has a range that runs backwards; give the earlier step first")
        return cls(call[2], call[1], (first, last) if call[3] else None, *rest)

    def steps(self, last: int) -> range:
        """Return the steps that the gate covers in a run that ends at step `last`."""
        first, final = (step if step >= 0 else last + 1 + step for step in self.span or (0, -1))
        return range(first, final + 1)


def _step(word: str) -> int:
    return -1 if word == "last" else int(word)
