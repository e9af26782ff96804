"""The outcome of one of the doctor's checks, and the log line in which a rank reports it.

Ranks report through the log because it reaches the launcher from any node.
"""

import re
from dataclasses import dataclass
from typing import Literal, Self, cast

from trainer.core.attempt import Attempt

Verdict = Literal["pass", "warning", "fail", "not applicable", "not run"]
LINE = re.compile(r"doctor \| (\d+) \| ([^|]*) \| ([^|]+) \| (pass|warning|fail|not applicable) \| (.*)")


@dataclass(frozen=True)
class Finding:
    """The outcome of a check. The text of a failure or a warning ends with its remedy."""

    verdict: Verdict
    text: str


def passed(text: str) -> Finding:
    return Finding("pass", text)


def failed(problem: str, remedy: str) -> Finding:
    return Finding("fail", f"{problem}; {remedy}")


def warned(problem: str, remedy: str) -> Finding:
    """Return the finding for a problem that only some runs would meet."""
    return Finding("warning", f"{problem}; {remedy}")


def not_applicable(reason: str) -> Finding:
    return Finding("not applicable", reason)


@dataclass(frozen=True)
class Report:
    """A finding as one rank has reported it."""

    rank: int
    node: str
    check: str
    finding: Finding

    @classmethod
    def parse(cls, line: str) -> Self | None:
        """Return the report in a line of the log, or None if the line has none."""
        match = LINE.search(line)
        return cls(int(match[1]), match[2], match[3], Finding(cast(Verdict, match[4]), match[5])) if match else None


def report(attempt: Attempt, check: str, finding: Finding) -> bool:
    """Print a finding to the log. Return False if it is a failure, after which the rank should not go on."""
    text = " ".join(finding.text.split())
    print(f"doctor | {attempt.rank} | {attempt.node} | {check} | {finding.verdict} | {text}", flush=True)
    return finding.verdict != "fail"
