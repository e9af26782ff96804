"""Divides a run's GPU-hours into what they were spent on, by the phase logs that the trainer keeps for each attempt.

The total is Slurm's. Every part but `unattributed` is measured, so that one shows how well the two agree.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from launcher.runs import Attempt, Run
from launcher.runs.attempts import AttemptStatus
from launcher.runs.status import Status
from trainer.records import phase_log
from trainer.records.phase_log import Position, Reading

# The keys of `account` in `status --json`, with their labels.
PARTS = {
    "startup": "start-up",
    "generation": "generation",
    "scoring": "scoring",
    "training": "training",
    "weight_sync": "weight sync",
    "saving": "saving",
    "evaluation": "evaluation",
    "waiting": "waiting for the other GPUs",
    "services": "GPUs of services",
    "between_phases": "between phases",
    "shutdown": "shutdown",
    "lost": "lost work",
    "not_recorded": "not recorded by the run's trainer",
    "unattributed": "unattributed",
}
PART_OF_PHASE = {
    phase_log.START_UP: "startup",
    "generate": "generation",
    **dict.fromkeys(("score", "teach"), "scoring"),
    **dict.fromkeys(("read", "train", "check"), "training"),
    **dict.fromkeys(("handover", "handback"), "weight_sync"),
    **dict.fromkeys(("save", "export"), "saving"),
    "evaluate": "evaluation",
    "wait": "waiting",
    phase_log.BETWEEN: "between_phases",
    phase_log.SHUTDOWN: "shutdown",
}
NEVER_LOST = ("startup", "saving", "shutdown")


@dataclass(frozen=True)
class _Log:
    """One of an attempt's phase logs, and the number of ranks that it stands for."""

    path: str
    last: Reading
    ranks: int


def of_run(run: Run, status: Status) -> dict[str, float]:
    """Return the GPU-hours of each of `PARTS`. They add up to `status.gpu_hours`."""
    attempts = [Attempt(run.folder / "attempts" / f"{each.attempt:04}") for each in status.attempts]
    logs = [_logs(attempt, shown.gpus) for attempt, shown in zip(attempts, status.attempts, strict=True)]
    firsts = [own[0].last.first if own else None for own in logs]
    hours = dict.fromkeys(PARTS, 0.0)
    for index, (attempt, shown) in enumerate(zip(attempts, status.attempts, strict=True)):
        taken_up = min(filter(None, firsts[index + 1 :]), default=None) or _saved(attempt)
        for part, gpu_seconds in _of_attempt(attempt, shown, logs[index], taken_up):
            hours[part] += gpu_seconds / 3600
    return hours | {"unattributed": status.gpu_hours - sum(hours.values())}


def rows(account: dict[str, float] | None) -> list[tuple[str, float, float]]:
    """Return the label, the GPU-hours and the share of each part that a table shows. None may have been measured."""
    total = sum((account or {}).values())
    if not account or total <= 0 or not any(account[part] for part in PART_OF_PHASE.values()):
        return []
    shown = (part for part in PARTS if account[part] or part in ("lost", "unattributed"))
    return [(PARTS[part], account[part], account[part] / total) for part in shown]


def _logs(attempt: Attempt, ranks: int) -> list[_Log]:
    """Return the training ranks' log, and then the generators' if there is one."""
    own, theirs = (f"{attempt.folder}/{name}" for name in (phase_log.OF_TRAINERS, phase_log.OF_GENERATORS))
    last, generating = (next(phase_log.newest_first(path), None) for path in (own, theirs))
    if last and generating and generating.generators < ranks:
        return [_Log(own, last, ranks - generating.generators), _Log(theirs, generating, generating.generators)]
    return [_Log(own, last, ranks)] if last else []


def _saved(attempt: Attempt) -> Position:
    """Return the position of the last checkpoint that an attempt has written."""
    note = attempt.note("saved")
    return int(note.get("step", 0)), int(note.get("stage", 0))


def _of_attempt(
    attempt: Attempt, shown: AttemptStatus, logs: Sequence[_Log], taken_up: Position
) -> Iterator[tuple[str, float]]:
    """Yield parts with their GPU-seconds, for an attempt whose work was kept up to the position `taken_up`."""
    start, end = shown.charged_from, shown.charged_until or time.time()
    yield "services", shown.service_gpus * max(end - start - shown.suspended_seconds, 0)
    if not logs:
        part = "not_recorded" if (attempt.folder / "started").exists() else "startup"
        yield part, shown.gpus * max(end - start - shown.suspended_seconds, 0)
        return
    kept_until = math.inf if shown.cause == "completed" or shown.end is None else _reached(logs[0], taken_up)
    concluded = "end" in attempt.note()
    for log in logs:
        yield "startup", log.ranks * max(min(log.last.began, end) - start, 0)
        kept = _parts_at(log, min(kept_until, end))
        for part, seconds in _parts_at(log, end).items():
            lost = 0 if part in NEVER_LOST else seconds - kept[part]
            yield from ((part, log.ranks * (seconds - lost)), ("lost", log.ranks * lost))
        if log.last.ended and concluded:  # the ranks have exited, and the batch script has seen to the job's end
            yield "shutdown", log.ranks * max(end - log.last.unix, 0)


def _reached(log: _Log, position: Position) -> float:
    """Return the Unix time at which the run came to a position. No checkpoint holds the work that followed it."""
    if log.last.first is None or position <= log.last.first:
        return 0
    reached = math.inf  # a kill may have come before the reading was written
    for reading in phase_log.newest_first(log.path):
        if reading.position is None or reading.position < position:
            break
        reached = reading.unix
    return reached


def _parts_at(log: _Log, unix: float) -> dict[str, float]:
    """Return the seconds of each part up to a Unix time, in proportion between the two readings around it."""
    earlier, later = Reading(log.last.began, log.last.began, {}), log.last
    for reading in phase_log.newest_first(log.path) if unix > log.last.began else ():
        if reading.unix <= unix:
            earlier = reading
            break
        later = reading
    share = min(max(unix - earlier.unix, 0) / (later.unix - earlier.unix), 1) if later.unix > earlier.unix else 0
    parts: dict[str, float] = defaultdict(float)
    for phase in later.seconds.keys() & PART_OF_PHASE.keys():
        before = earlier.seconds.get(phase, 0)
        parts[PART_OF_PHASE[phase]] += before + share * (later.seconds[phase] - before)
    return parts
