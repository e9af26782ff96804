"""Determines the status of one attempt from its notes and from sacct's rows.

`status --json` prints the fields of the dataclasses here, so their names are part of the interface.
"""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self

from launcher import slurm
from launcher.runs import Attempt, Run
from trainer.core import files

# The cause for each Slurm state. It is used when the batch script could not tell the cause, or was killed first.
CAUSES = {
    "CANCELLED": "cancelled",
    "NODE_FAIL": "node_failure",
    "OUT_OF_MEMORY": "out_of_memory",
    "PREEMPTED": "preempted",
    "TIMEOUT": "time_limit",
}
# The script records these when it does not know more, so Slurm's state takes precedence.
UNCERTAIN_CAUSES = ("lost", "requeued")
# With these causes, an error that a rank reports as it is stopped is not the run's failure.
NOT_FAILURES = ("completed", "cancelled", "preempted", "requeued", "node_failure")
# What the batch script writes into the note `attempt` before the attempt begins.
FIRST_FIELDS = {"job", "start", "ranks", "nodes"}
CLOCK_SKEW_SECONDS = 60  # allowed between a node and Slurm's controller


@dataclass
class Failure:
    """Why an attempt failed, and where, if that is known."""

    cause: str
    error: str
    rank: int | None = None
    node: str | None = None


@dataclass
class AttemptStatus:
    """The status of one attempt."""

    attempt: int
    job_id: str
    nodes: str
    start: int
    end: int | None
    cause: str | None  # None while it runs
    slurm_state: str | None
    steps_gained: int
    gpu_hours: float
    log: str
    failure: Failure | None
    excluded: str | None
    notices: list[str]
    gpus: int = 0  # its ranks
    allocated_gpus: int | None = None  # by sacct; more than its ranks if it had nodes that it did not fill
    # The time that `gpu_hours` counts, which is sacct's if that has the attempt, and otherwise `start` and `end`.
    charged_from: int = 0
    charged_until: int | None = None
    suspended_seconds: int = 0  # between those two, which do not count
    service_gpus: int = 0  # over all its nodes


class Notes(NamedTuple):
    """The `key=value` files of one attempt."""

    attempt: Attempt
    own: dict[str, str]
    failure: dict[str, str]
    progress: dict[str, str]
    saved: dict[str, str]

    @classmethod
    def of(cls, attempt: Attempt) -> Self:
        return cls(attempt, *map(attempt.note, ("attempt", "failure", "progress", "saved")))


def full_disk(run: Run) -> Failure:
    return Failure(
        "storage",
        f"the disk of {run.folder.parent} is full, or its quota is used up; free some space, then run "
        f"`resume {run.name}`",
    )


def of_attempt(
    run: Run, notes: Notes, following: Notes | None, accounts: dict[str, list[slurm.Row]], running: bool
) -> AttemptStatus:
    attempt, note, failure, progress, saved = notes
    rows, restart = accounts.get(note.get("job", ""), []), int(note.get("restart", 0))
    row = rows[restart] if restart < len(rows) else None
    # Once an elastic job has given nodes back, each of its attempts overwrites the job's last row.
    doubtful = following or restart or len(rows) > 1
    if rows and doubtful and note.get("job") in files.read_lines(f"{run.folder}/resized"):
        row = None if following and following.own.get("job") == note.get("job") else rows[-1]
    cause = note.get("cause") or (None if running else "lost")
    if row and (cause in UNCERTAIN_CAUSES or (row.state == "NODE_FAIL" and cause != "completed")):
        cause = CAUSES.get(row.state, cause)
    end = int(note["end"]) if "end" in note else None
    if end is None and not running:
        end = (row and row.end) or modified(attempt.log_name) or int(note.get("start", 0))
    start = int(note.get("start", end or time.time()))
    reached = int((progress if end is None else saved).get("step") or 0)
    if following and progress:  # it may have ended between completing a checkpoint and noting that
        reached = max(reached, int(following.progress.get("first_step", 0)))
    why = full_disk(run) if cause == "storage" else None  # the note `failure` may not have fitted on the disk
    if failure.get("cause") and cause not in NOT_FAILURES:
        rank = int(failure["rank"]) if "rank" in failure else None
        why = Failure(failure["cause"], failure.get("error", "see the log"), rank, failure.get("node") or None)
    ranks, service_gpus = int(note.get("ranks", 0)), int(note.get("service_gpus", 0))
    charged_from, charged_until = _charged(row, start, end)
    suspended = int(note.get("suspended", 0))
    return AttemptStatus(
        attempt=attempt.number,
        job_id=note.get("job", ""),
        nodes=note.get("nodes", ""),
        start=start,
        end=end,
        cause=cause,
        slurm_state=row.state if row else None,
        steps_gained=max(reached - int(progress.get("first_step", 0)), 0),
        gpu_hours=max((charged_until or time.time()) - charged_from - suspended, 0) * (ranks + service_gpus) / 3600,
        log=attempt.log_name,
        failure=why,
        excluded=note.get("excluded"),
        notices=attempt.notices(),
        gpus=ranks,
        service_gpus=service_gpus,
        allocated_gpus=(row and row.gpus) or None,
        charged_from=charged_from,
        charged_until=charged_until,
        suspended_seconds=suspended,
    )


def _charged(row: slurm.Row | None, start: int, end: int | None) -> tuple[int, int | None]:
    """Return the start and the end that count for an attempt: those of sacct's row, if that is its own."""
    if row and row.start and row.start - CLOCK_SKEW_SECONDS <= start <= (row.end or start) + CLOCK_SKEW_SECONDS:
        return row.start, row.end or end
    return start, end


def hours_without_attempt(attempts: Sequence[AttemptStatus], accounts: dict[str, list[slurm.Row]]) -> float:
    """Return the GPU-hours of jobs that ended before they began an attempt, as on a node that failed at once."""
    spans = [(each.charged_from, each.charged_until or time.time()) for each in attempts]
    ranks = attempts[-1].gpus + attempts[-1].service_gpus if attempts else 0
    return sum(
        (row.end - row.start) * (ranks or row.gpus) / 3600
        for row in chain.from_iterable(accounts.values())
        if row.start and row.end and all(row.end <= start or end <= row.start for start, end in spans)
    )


def modified(path: str) -> int | None:
    return int(os.path.getmtime(path)) if os.path.exists(path) else None  # noqa: PTH110, PTH204
