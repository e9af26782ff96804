"""Determines the status of runs from their own files and one call each to squeue and sacct.

`status --json` prints the fields of `Status`, so their names are part of the interface.
"""

import contextlib
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any

from launcher import slurm
from launcher.runs import Run, Submission, registry, waiting
from launcher.runs.attempts import (
    FIRST_FIELDS,
    AttemptStatus,
    Failure,
    Notes,
    full_disk,
    hours_without_attempt,
    modified,
    of_attempt,
)
from launcher.runs.jobs import Jobs, Survey
from trainer.core import files
from trainer.core.errors import UserError

if TYPE_CHECKING:
    from launcher.runs.diagnosis import Finding
    from launcher.runs.gates import Verdict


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
    expected_start: int | None = None  # Slurm's estimate, while it is pending
    expected_end: int | None = None  # while it is running, if it is not interrupted
    gpu_hours: float = 0.0
    # These three are None until `with_usage` has filled them in.
    account: dict[str, float] | None = None  # the GPU-hours by what they were spent on; None for a command
    max_gpu_hours: float | None = None
    disk: dict[str, int] | None = None  # in bytes
    kept_share: float | None = None  # the share of the GPU-hours that went into training steps that were not lost
    failure: Failure | None = None
    gates: "list[Verdict] | None" = None  # None until `with_gates` has filled it in
    diagnosis: "list[Finding] | None" = None  # why it does not learn; None until `with_diagnosis` has filled it in
    parent: str | None = None  # the RUN_DIR@STEP that it forked or evaluates, which `with_diagnosis` also fills in
    after: str | None = None  # the directory of the run that has yet to let it start
    evaluation: dict[str, float] | None = None  # the results of a run that only evaluates
    attempts: list[AttemptStatus] = field(default_factory=list)
    live_jobs: list[str] = field(default_factory=list)
    source: str | None = None  # where the status comes from, if sacct did not respond
    controller_away: bool = False
    notices: list[str] = field(default_factory=list)  # about damaged records, and a run that has been moved

    @property
    def ended(self) -> bool:
        return self.state not in ("pending", "running")

    @property
    def passed(self) -> bool:
        assert self.gates is not None
        return self.state == "completed" and all(verdict.passed for verdict in self.gates)


def with_gates(run: Run, status: Status) -> Status:
    """Fill in the verdicts on the run's gates, and return `status`.

    This is separate from `query` because it reads all of metrics.jsonl, which is too slow for a list of all runs.
    """
    run, status.gates = registry.current(run), []
    if run.record().get("gates"):
        from launcher.runs import gates

        status.gates = gates.judge(run, status.state)
    return status


def with_diagnosis(run: Run, status: Status) -> Status:
    """Fill in why the run does not learn and which run it comes from, and return `status`.

    This is separate from `query` because it reads the run's settings, which is too slow for hundreds of runs.
    """
    run, status.diagnosis = registry.current(run), []
    if status.steps is not None:
        from launcher.config import settings
        from launcher.runs import diagnosis

        try:
            config = settings.load(run.config)
        except UserError:
            if status.step >= diagnosis.FEWEST_STEPS:
                status.notices.append(f"{run.config}: cannot be read, so the run is not diagnosed; restore it")
            return status
        if isinstance(config, settings.Training):
            status.diagnosis, status.parent = diagnosis.diagnose(run, config).findings, config.fork
    return status


def with_usage(run: Run, status: Status) -> Status:
    """Fill in the account of GPU-hours, their budget and the run's size, and return `status`.

    This is separate from `query` because it visits every file of the run, which is too slow for a list of all runs.
    """
    from launcher.config import settings
    from launcher.runs import account, disk

    run = registry.current(run)
    status.account, status.disk = None if status.steps is None else account.of_run(run, status), disk.usage(run)
    with contextlib.suppress(UserError):
        status.max_gpu_hours = settings.load(run.config).max_gpu_hours
    return status


def query(runs: Sequence[Run], *, accounting: bool = True) -> list[Status]:
    """Return the status of each run. With `accounting=False`, sacct is used only if squeue does not respond."""
    # Slurm is asked first: a job that ends in between has written its record by the time that is read.
    runs = list(map(registry.current, runs))
    survey = Survey(runs, accounting=accounting)
    statuses = [_status(run, survey.of(run)) for run in runs]
    for status in statuses:
        status.source, status.controller_away = survey.source, survey.outage is not None
    return statuses


def _status(run: Run, jobs: Jobs) -> Status:
    """Return one run's status, from whichever of its records can be read."""
    submissions, queue, accounts, notices = jobs.submissions, jobs.queue, jobs.accounts, []
    try:
        record = run.record()
        cluster, steps, created = record["cluster"], record["steps"], record["history"][0]["time"]
    except UserError as error:
        cluster, steps, created = "unknown", None, 0
        notices.append(str(error))
    attempts = [Notes.of(attempt) for attempt in run.attempts()]
    notices += [
        f"{notes.attempt.folder}/attempt: is damaged, so what is shown of attempt {notes.attempt.number} is incomplete"
        for notes in attempts
        if not notes.own.keys() >= FIRST_FIELDS
    ]
    first = max((index for index, entry in enumerate(submissions) if entry.kind != "successor"), default=0)
    current = submissions[first:]
    rows = {id: found[-1] for id, found in accounts.items() if found} | {row.job_id: row for row in queue or []}
    live = [row for row in (rows.values() if queue is None else queue) if row.live]
    last = attempts[-1].own if attempts else {}
    if not any((entry.job_id, entry.pid) == (last.get("job"), last.get("pid", "")) for entry in current):
        last = {}  # it is from before the run was resumed

    status = Status(run.name, str(run.folder), cluster, steps=steps, notices=notices)
    status.job_id = live[0].job_id if live else last.get("job") or (current[-1].job_id if current else None)
    status.live_jobs = [row.job_id for row in live]
    if current and current[0].kind == "process":
        if (alive := run.is_running(current[0])) is None:  # on another host, which may have died
            alive = last.get("next") != "none" and current[0].job_id not in jobs.gone
        status.state = "running" if alive else ""
    elif running := [row for row in live if row.state not in ("PENDING", "REQUEUED", "REQUEUE_HOLD")]:
        status.state, status.job_id = "running", running[0].job_id
    elif live and not run.completed.exists():
        status.state, status.reason = "pending", live[0].reason if live[0].reason not in ("", "None") else None
        status.expected_start = live[0].start if queue is not None else None
        if (before := run.submitted_at()) and not os.path.lexists(before):
            notices.append(f"{run.name}: was moved from {before}, so its job will fail; cancel the run and `resume` it")
    elif current and last.get("next") != "none" and not (run.completed.exists() or run.disk_full.exists()):
        unconfirmed = any(entry.job_id not in jobs.known for entry in current)  # as when queued since we asked
        status.state = "" if not unconfirmed else "running" if last and "end" not in last else "pending"
    else:
        status.state = ""

    for attempt, following in zip(attempts, [*attempts[1:], None], strict=False):
        running_now = status.state == "running" and attempt is attempts[-1] and bool(last or "job" not in attempt.own)
        status.attempts.append(of_attempt(run, attempt, following, accounts, running_now))
    if not status.state:
        _conclude(run, status, current, last, rows)
    if ahead := waiting.ahead_of(run):
        _explain_wait(run, ahead, status)
    status.gpu_hours = sum(attempt.gpu_hours for attempt in status.attempts)
    status.gpu_hours += hours_without_attempt(status.attempts, accounts)
    _add_progress(run, status, attempts, created)
    return status


def _explain_wait(run: Run, ahead: Run, status: Status) -> None:
    """Give the state and the reason of a run that the one `ahead` of it has not let start."""
    status.after = str(ahead.folder)
    if not status.ended:
        status.state, status.reason = "pending", f"waits for {ahead.name}"
        return
    if status.job_id in files.read_lines(run.folder / "cancelled"):
        return
    why = waiting.refusal(run)
    if not why and ahead.exists() and (now := query([ahead], accounting=False)[0]).state in ("failed", "cancelled"):
        why = "never started" if now.after else "was cancelled" if now.state == "cancelled" else "has failed"
    if why:
        status.state, status.failure, status.reason = "cancelled", None, f"never started, because {ahead.name} {why}"


def _conclude(
    run: Run, status: Status, current: list[Submission], last: dict[str, str], rows: dict[str, slurm.Row]
) -> None:
    """Set the final state and the failure of a run that has no job left."""
    final = status.attempts[-1] if last else None
    row = rows.get(current[-1].job_id) if current else None
    cancel_requested = bool(current) and current[-1].job_id in files.read_lines(run.folder / "cancelled")
    if run.completed.exists():
        status.state = "completed"
    elif final and final.cause == "cancelled":
        status.state = "cancelled"
    elif run.disk_full.exists() and not (cancel_requested or (final and final.failure and last.get("next") == "none")):
        status.state, status.failure = "failed", full_disk(run)
    elif final and (last.get("next") == "none" or current[0].kind == "process"):
        status.state, status.reason = "failed", last.get("verdict")
        status.failure = final.failure or Failure(
            final.cause or "lost", "the run did not finish; continue it with `resume`"
        )
    elif cancel_requested or (row.state == "CANCELLED" if row else bool(final and last.get("next"))):
        status.state = "cancelled"
    else:
        output = "process.out" if current and current[0].kind == "process" else f"slurm-{status.job_id}.out"
        last_line = "".join(files.read_lines(run.folder / "logs" / output)[-1:]).strip()[:2000]
        hint = "continue it with `resume`"
        if (before := run.submitted_at()) and not os.path.lexists(before):
            hint = f"the run was moved from {before}; {hint}"
        elif not status.attempts or (not final and status.attempts[-1].job_id):
            hint = "it left no log, so check that the nodes can write to runs_dir"
        error = f"the job ended as {row.state if row else 'unknown'}; {last_line or hint}"
        status.state, status.failure = "failed", (final and final.failure) or Failure("lost", error)


def _numbers(row: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in row.items() if files.is_number(value)}


def _add_progress(run: Run, status: Status, attempts: list[Notes], created: int) -> None:
    """Fill in the step, the reward, the time left and the share of the GPU-hours that was kept."""
    if status.steps is None:
        return
    progress = next(filter(None, (attempt.progress for attempt in reversed(attempts))), {})
    rows = files.with_steps(map(_numbers, files.last_rows(f"{run.folder}/metrics.jsonl")))
    last = next(rows, {"step": 0})
    status.step, status.reward = last["step"], last.get("train/reward")
    if not status.ended and "seconds_left" in progress:
        status.seconds_left = float(progress["seconds_left"])
        if status.state == "running":  # the estimate is from the end of the latest step
            noted = modified(f"{attempts[-1].attempt.folder}/progress") or time.time()
            status.expected_end = int(max(noted + status.seconds_left, time.time()))
    # Steps after the last checkpoint count as kept only while their attempt is still running.
    saved = max((int(attempt.saved.get("step", 0)) for attempt in attempts), default=0)
    kept = status.step if status.state in ("running", "completed") else saved
    row = next((row for row in chain([last], rows) if row["step"] <= kept), {})
    if "time/step" in last and not any(key.startswith("train/") for key in last):  # a run that only evaluates
        status.evaluation = {name: value for name, value in last.items() if name.startswith("eval/")}
        status.steps = status.step  # for an awaited `@best`, run.json could not know it
        return
    own = row.get("time/unix", 0) > created  # otherwise the row was copied from a fork's source run
    if status.gpu_hours:
        status.kept_share = min(own * row.get("time/total_gpu_seconds", 0) / 3600 / status.gpu_hours, 1.0)
