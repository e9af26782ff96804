"""Determines the status of runs from their own files and one call each to squeue and sacct.

`status --json` prints the fields of the dataclasses here, so their names are part of the interface.
"""

import os
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from launcher import slurm
from launcher.runs import Attempt, Run, Submission
from trainer.core import files

if TYPE_CHECKING:
    from launcher.runs.gates import Verdict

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


@dataclass
class Status:
    """The status of a run."""

    run: str
    run_dir: str
    cluster: str
    state: str = "pending"
    job_id: str | None = None
    reason: str | None = None  # why it is pending, or why it was not retried
    step: int = 0
    steps: int | None = None  # None for a command
    reward: float | None = None
    seconds_left: float | None = None
    gpu_hours: float = 0.0
    kept_share: float | None = None  # the share of the GPU-hours that went into training steps that were not lost
    failure: Failure | None = None
    gates: "list[Verdict] | None" = None  # None until `with_gates` has filled it in
    attempts: list[AttemptStatus] = field(default_factory=list)
    live_jobs: list[str] = field(default_factory=list)
    source: str | None = None  # where the status comes from, if sacct did not respond

    @property
    def ended(self) -> bool:
        return self.state not in ("pending", "running")

    @property
    def passed(self) -> bool:
        assert self.gates is not None
        return self.state == "completed" and all(verdict.passed for verdict in self.gates)


class _Notes(NamedTuple):
    """The `key=value` files of one attempt."""

    attempt: Attempt
    own: dict[str, str]
    failure: dict[str, str]
    progress: dict[str, str]
    saved: dict[str, str]

    @classmethod
    def of(cls, attempt: Attempt) -> Self:
        return cls(attempt, *map(attempt.note, ("attempt", "failure", "progress", "saved")))


def with_gates(run: Run, status: Status) -> Status:
    """Fill in the verdicts on the run's gates, and return `status`.

    This is separate from `query` because it reads all of metrics.jsonl, which is too slow for a list of all runs.
    """
    status.gates = []
    if run.record().get("gates"):
        from launcher.runs import gates

        status.gates = gates.judge(run, status.state)
    return status


def query(runs: Sequence[Run], *, accounting: bool = True) -> list[Status]:
    """Return the status of each run. With `accounting=False`, sacct is used only if squeue does not respond."""
    # Slurm is asked first: a job that ends in between has written its record by the time that is read.
    jobs = [run.submissions() for run in runs]
    batch = {entry.job_id for entries in jobs for entry in entries if entry.kind != "process"}
    queue, accounts, source = None, None, None
    if any(entry.job_id.isdigit() for entries in jobs for entry in entries):
        lists = (f"{run.folder}/jobs" for run, entries in zip(runs, jobs, strict=True) if entries)
        queue = slurm.queue("--user=" + ",".join({str(os.stat(path).st_uid) for path in lists}))  # noqa: PTH116
    if batch:
        accounts = slurm.accounts(batch) if accounting or queue is None else {}
        if accounts is None:
            source = "the runs' own records" if queue is None else "squeue and the runs' own records"
    live = None if queue is None else {row.job_id for row in queue if row.live}
    statuses, named, asked = [], defaultdict(list), queue is not None or accounts is not None
    for row in queue or []:
        named[row.name].append(row)
    for run in runs:
        # Job ids are reused, and other jobs may be started in a run's directory.
        submissions = run.submissions()  # again: a job may have queued its successor
        ids = {entry.job_id for entry in submissions}
        rows = {id: [row for row in (accounts or {}).get(id, []) if _is_of(run, row)] for id in ids}
        queued = None if queue is None else [row for row in named[run.name] if _is_of(run, row)]
        gone = {id for id in ids if id.isdigit() and live is not None and id not in live}
        statuses.append(_status(run, submissions, queued, rows, gone, asked=asked, known=batch))
        statuses[-1].source = source
    return statuses


def _is_of(run: Run, row: slurm.Row) -> bool:
    if row.name != run.name:
        return False
    return row.workdir == str(run.folder) or Path(row.workdir).resolve() == run.folder.resolve()


def _status(
    run: Run,
    submissions: list[Submission],
    queue: list[slurm.Row] | None,
    accounts: dict[str, list[slurm.Row]],
    gone: set[str],
    *,
    asked: bool,
    known: set[str],
) -> Status:
    """Return one run's status.

    `gone` holds the job ids that have left the queue, `asked` says whether Slurm responded, and `known` holds the job
    ids that existed when it was queried.
    """
    record, attempts = run.record(), [_Notes.of(attempt) for attempt in run.attempts()]
    first = max((index for index, entry in enumerate(submissions) if entry.kind != "successor"), default=0)
    current = submissions[first:]
    rows = {id: found[-1] for id, found in accounts.items() if found} | {row.job_id: row for row in queue or []}
    live = [row for row in (rows.values() if queue is None else queue) if row.live]
    last = attempts[-1].own if attempts else {}
    if not any((entry.job_id, entry.pid) == (last.get("job"), last.get("pid", "")) for entry in current):
        last = {}  # it is from before the run was resumed

    status = Status(run.name, str(run.folder), record["cluster"], steps=record["steps"])
    status.job_id = live[0].job_id if live else last.get("job") or (current[-1].job_id if current else None)
    status.live_jobs = [row.job_id for row in live]
    if current and current[0].kind == "process":
        if (alive := run.is_running(current[0])) is None:  # on another host, which may have died
            alive = last.get("next") != "none" and current[0].job_id not in gone
        status.state = "running" if alive else ""
    elif running := [row for row in live if row.state not in ("PENDING", "REQUEUED", "REQUEUE_HOLD")]:
        status.state, status.job_id = "running", running[0].job_id
    elif live and not run.completed.exists():
        status.state, status.reason = "pending", live[0].reason if live[0].reason not in ("", "None") else None
    elif current and last.get("next") != "none" and not run.completed.exists():
        unconfirmed = not asked or any(entry.job_id not in known for entry in current)  # or queued since we asked
        status.state = "" if not unconfirmed else "running" if last and "end" not in last else "pending"
    else:
        status.state = ""

    for attempt in attempts:
        running_now = status.state == "running" and bool(last) and attempt is attempts[-1]
        status.attempts.append(_attempt(attempt, accounts, running_now))
    if not status.state:
        _conclude(run, status, current, last, rows)
    _add_progress(run, status, attempts, record["history"][0]["time"])
    return status


def _conclude(
    run: Run, status: Status, current: list[Submission], last: dict[str, str], rows: dict[str, slurm.Row]
) -> None:
    """Set the final state and the failure of a run that has no job left."""
    final = status.attempts[-1] if last else None
    row = rows.get(current[-1].job_id) if current else None
    cancel_requested = bool(current) and current[-1].job_id in files.read_text(run.folder / "cancelled").split()
    if run.completed.exists():
        status.state = "completed"
    elif final and final.cause == "cancelled":
        status.state = "cancelled"
    elif final and (last.get("next") == "none" or current[0].kind == "process"):
        status.state, status.reason = "failed", last.get("verdict")
        status.failure = final.failure or Failure(
            final.cause or "lost", "the run did not finish; continue it with `resume`"
        )
    elif cancel_requested or (row.state == "CANCELLED" if row else bool(final and last.get("next"))):
        status.state = "cancelled"
    else:
        output = "process.out" if current and current[0].kind == "process" else f"slurm-{status.job_id}.out"
        last_line = files.read_text(run.folder / "logs" / output).strip().rpartition("\n")[2]
        hint = (
            "it left no log, so check that the nodes can write to runs_dir"
            if not final
            else "continue it with `resume`"
        )
        error = f"the job ended as {row.state if row else 'unknown'}; {last_line or hint}"
        status.state, status.failure = "failed", (final and final.failure) or Failure("lost", error)


def _attempt(notes: _Notes, accounts: dict[str, list[slurm.Row]], running: bool) -> AttemptStatus:
    attempt, note, failure, progress, saved = notes
    rows, restart = accounts.get(note["job"], []), int(note.get("restart", 0))
    row = rows[restart] if restart < len(rows) else None
    cause = note.get("cause") or (None if running else "lost")
    if row and (cause in UNCERTAIN_CAUSES or (row.state == "NODE_FAIL" and cause != "completed")):
        cause = CAUSES.get(row.state, cause)
    start, end = int(note["start"]), int(note["end"]) if "end" in note else None
    if end is None and not running:
        end = (row and row.end) or int(attempt.log.stat().st_mtime if attempt.log.exists() else start)
    reached = progress.get("step") if end is None else saved.get("step")
    failed = bool(failure) and cause not in NOT_FAILURES
    rank = int(failure["rank"]) if failure.get("rank", "").isdigit() else None
    return AttemptStatus(
        attempt=attempt.number,
        job_id=note["job"],
        nodes=note["nodes"],
        start=start,
        end=end,
        cause=cause,
        slurm_state=row.state if row else None,
        steps_gained=max(int(reached or 0) - int(progress.get("first_step", 0)), 0),
        gpu_hours=((end or time.time()) - start) * int(note["ranks"]) / 3600,
        log=attempt.log_name,
        failure=Failure(failure["cause"], failure["error"], rank, failure.get("node") or None) if failed else None,
        excluded=note.get("excluded"),
        notices=attempt.notices(),
    )


def _add_progress(run: Run, status: Status, attempts: list[_Notes], created: int) -> None:
    """Fill in the step, the reward, the time left and the GPU-hours."""
    status.gpu_hours = sum(attempt.gpu_hours for attempt in status.attempts)
    if status.steps is None:
        return
    progress = next(filter(None, (attempt.progress for attempt in reversed(attempts))), {})
    rows = files.last_rows(f"{run.folder}/metrics.jsonl")
    last = next(rows, {"step": 0})
    status.step, status.reward = last["step"], last.get("train/reward")
    if not status.ended and "seconds_left" in progress:
        status.seconds_left = float(progress["seconds_left"])
    # Steps after the last checkpoint count as kept only while their attempt is still running.
    saved = max((int(attempt.saved.get("step", 0)) for attempt in attempts), default=0)
    kept = status.step if status.state in ("running", "completed") else saved
    row = next((row for row in chain([last], rows) if row["step"] <= kept), {})
    if "time/step" in last and not any(key.startswith("train/") for key in last):  # a run that only evaluates
        return
    own = row.get("time/unix", 0) > created  # otherwise the row was copied from a fork's source run
    if status.gpu_hours:
        status.kept_share = min(own * row.get("time/total_gpu_seconds", 0) / 3600 / status.gpu_hours, 1.0)
