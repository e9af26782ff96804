"""The verdicts on a suite's runs, as a table or as JSON."""

import json
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from launcher import console
from launcher.commands import display, logs
from launcher.commands.suite.record import Member, Record
from launcher.runs import Run, gates, status
from launcher.runs.history import History
from launcher.runs.status import Status
from trainer.core.errors import UserError

NOT_STARTED = "not started"
TO_RERUN = {"failed", NOT_STARTED}


@dataclass(frozen=True)
class Outcome:
    """One member of a suite with its current status, which is None if it never started."""

    member: Member
    status: Status | None

    @property
    def verdict(self) -> str:
        if self.status is None:
            return NOT_STARTED
        return self.status.state if not self.status.ended else "passed" if self.status.passed else "failed"

    @property
    def log(self) -> str | None:
        return self.status.attempts[-1].log if self.status and self.status.attempts else None

    @property
    def speed(self) -> float | None:
        run = self.member.run
        return gates.speed(History(run.folder / "metrics.jsonl", [gates.SPEED])) if run else None

    def reasons(self) -> list[str]:
        """Return why the run failed: its failure, or each gate that it did not pass."""
        if self.status is None or self.verdict != "failed":
            return []
        if self.status.state != "completed":
            return [display.explain(self.status.failure) if self.status.failure else self.status.state]
        return [str(verdict) for verdict in self.status.gates or [] if not verdict.passed]


def outcomes_of(members: Sequence[Member]) -> list[Outcome]:
    """Return the current outcome of each member."""
    runs = {member.label: run for member in members if (run := member.run)}
    found = dict(zip(runs, map(_judged, runs.values(), status.query(list(runs.values()))), strict=True))
    return [Outcome(member, found.get(member.label)) for member in members]


def _judged(run: Run, now: Status) -> Status:
    """Return the status with its gates. If they cannot be read, this run fails, and the others keep their verdicts."""
    try:
        return status.with_gates(run, now)
    except UserError as error:
        now.gates = [gates.Verdict("those in run.json", False, reason=str(error))]
        return now


def wait(members: Sequence[Member]) -> None:
    """Wait until all runs have ended, printing each change of state.

    Slurm is polled once for all runs, and less often while nothing changes.
    """
    runs = {member.label: run for member in members if (run := member.run)}
    printed: dict[str, str] = {}
    seen, changed, due = None, 0.0, 0.0
    while runs:
        notes = [attempt.note() for run in runs.values() for attempt in run.attempts()[-1:]]
        if notes != seen:
            seen, changed, due = notes, time.monotonic(), 0.0
        if (now := time.monotonic()) >= due:
            due = now + min(1 + (now - changed) / 10, logs.LONGEST_POLL_SECONDS)
            for label, one in zip(list(runs), status.query(list(runs.values()), accounting=False), strict=True):
                if printed.get(label) != (state := one.state + (f" ({one.reason})" if one.reason else "")):
                    printed[label] = state
                    console.say(f"{label}: {state}")
                if one.ended:
                    del runs[label]
        time.sleep(1 if runs else 0)


def exit_code(outcomes: Sequence[Outcome]) -> int:
    """Return 0 if all runs passed, 1 if any failed, and 3 otherwise."""
    verdicts = {outcome.verdict for outcome in outcomes}
    return 1 if "failed" in verdicts else 0 if verdicts == {"passed"} else 3


def print_json(record: Record, outcomes: Sequence[Outcome]) -> None:
    runs = [
        {"label": one.member.label, "verdict": one.verdict, "log": one.log, "tokens_per_second_per_gpu": one.speed}
        | {"published": one.member.published}
        | (asdict(one.status) if one.status else {})
        for one in outcomes
    ]
    result = {"suite": record.name, "record": str(record.path), "passed": not exit_code(outcomes), "runs": runs}
    print(json.dumps(result, indent=1))


def print_table(record: Record, outcomes: Sequence[Outcome]) -> None:
    compared = any(member.compared for member in record.members)
    header = ["RUN", "VERDICT", "GATES", "ATTEMPTS", "GPU-HOURS"]
    header += ["TOKENS/S/GPU", "PUBLISHED", "RATIO", "PUBLISHED FOR"] * compared
    rows = [
        [one.member.label, one.verdict, *_progress(one.status), *(_speeds(one) if compared else []), one.log]
        for one in outcomes
    ]
    display.print_table([*header, "LOG"], rows)
    print()
    for one in outcomes:
        for reason in one.reasons():
            print(console.plain(f"{one.member.label}: {reason}"))
    verdicts = [one.verdict for one in outcomes]
    counts = ", ".join(f"{verdicts.count(word)} {word}" for word in dict.fromkeys(verdicts))
    again = f"; `python -m launcher suite {record.name} --rerun` submits the failures again"
    print(console.plain(f"{record.name}: {counts}" + again * bool(TO_RERUN & set(verdicts))))


def _progress(now: Status | None) -> list[str | None]:
    if now is None:
        return [None] * 3
    passed = f"{sum(bool(one.passed) for one in now.gates)}/{len(now.gates)}" if now.gates and now.ended else None
    causes = ", ".join(dict.fromkeys(one.cause for one in now.attempts if one.cause and one.cause != "completed"))
    return [passed, f"{len(now.attempts)}" + f" ({causes})" * bool(causes), f"{now.gpu_hours:.1f}"]


def _speeds(outcome: Outcome) -> list[str | None]:
    ours, published = outcome.speed, outcome.member.published
    shown = None if ours is None else f"{ours:.1f}"
    if not published:
        return [shown, None, None, None]
    theirs = published["tokens_per_second_per_gpu"]
    return [shown, f"{theirs:g}", None if ours is None else f"{ours / theirs:.2f}", published["source"]]
