"""Asks Slurm about the jobs of runs, with one call each to squeue and sacct, and tells whose job is whose."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from launcher import console, slurm
from launcher.runs import Run, Submission

# Slurm may already have requeued a job whose last row in sacct has one of these states.
INTERRUPTED = ("NODE_FAIL", "PREEMPTED")


@dataclass
class Jobs:
    """What Slurm knows about one run's jobs."""

    submissions: list[Submission]
    queue: list[slurm.Row] | None  # None if squeue did not respond
    accounts: dict[str, list[slurm.Row]]
    gone: set[str]  # the job ids that have left the queue
    known: set[str]  # the job ids for which Slurm's answer can be trusted


class Survey:
    """Slurm's answers about the jobs of several runs. With `accounting=False`, sacct is asked only if squeue fails."""

    _was_away: ClassVar[bool] = False  # so that a command which polls names an outage only once

    def __init__(self, runs: Sequence[Run], *, accounting: bool) -> None:
        listed = [run.submissions() for run in runs]
        self._batch = {entry.job_id for entries in listed for entry in entries if entry.kind != "process"}
        self.outage: slurm.OutageError | None = None
        self.source: str | None = None
        self._accounts: dict[str, list[slurm.Row]] | None = None
        # A run may have a job that is not on its list, if `submit` was killed while sbatch ran.
        in_slurm = any(not entries or any(entry.job_id.isdigit() for entry in entries) for entries in listed)
        self._queue = self._ask_controller(runs) if in_slurm else None
        if self._batch:
            self._accounts = slurm.accounts(self._batch) if accounting or self._queue is None else {}
            if self._accounts is None:
                self.source = "the runs' own records" if self._queue is None else "squeue and the runs' own records"
        self._by_id: dict[str, list[slurm.Row]] = defaultdict(list)
        self._by_name: dict[str, list[slurm.Row]] = defaultdict(list)
        for row in self._queue or ():
            self._by_id[row.job_id].append(row)
            self._by_name[row.name].append(row)

    def _ask_controller(self, runs: Sequence[Run]) -> list[slurm.Row] | None:
        paths = (f"{run.folder}/{name}" for run in runs for name in ("jobs", "."))
        owners = {str(os.stat(path).st_uid) for path in paths if os.path.exists(path)}  # noqa: PTH110, PTH116
        queue = None
        try:
            queue = slurm.jobs("--user=" + ",".join(owners))
        except slurm.OutageError as error:
            self.outage = error
            if not Survey._was_away:
                console.notice(f"{slurm.away(error)}, so states may be out of date; running jobs wait for it")
        except slurm.CommandError:
            pass
        Survey._was_away = self.outage is not None
        return queue

    def of(self, run: Run) -> Jobs:
        """Return one run's share of the answers."""
        submissions = run.submissions()  # again: a job may have queued its successor
        ids = dict.fromkeys(entry.job_id for entry in submissions)
        accounts = {id: [row for row in (self._accounts or {}).get(id, []) if _ran_in(run, row)] for id in ids}
        if self._queue is None:
            known = self._batch if self._accounts is not None else set()
            if self.outage:  # sacct then lags for as long as the outage lasts
                known = {id for id, rows in accounts.items() if rows and rows[-1].state not in INTERRUPTED}
            return Jobs(submissions, None, accounts, set(), known)
        queue = [row for id in reversed(ids) for row in self._by_id[id] if _ran_in(run, row)]
        queue += [row for row in self._by_name[run.name] if row.job_id not in ids and _will_run_in(run, row)]
        gone = {id for id in ids if id.isdigit() and not any(row.live for row in self._by_id[id])}
        return Jobs(submissions, queue, accounts, gone, self._batch)


def _is_folder(run: Run, path: str) -> bool:
    return path == str(run.folder) or os.path.realpath(path) == os.path.realpath(run.folder)


def _ran_in(run: Run, row: slurm.Row) -> bool:
    """Return whether a job whose id is on the run's list is the run's own.

    Job ids are reused, and a copy of a run has the list of the original.
    """
    if row.name != row.workdir.rpartition("/")[2]:
        return False
    if _is_folder(run, row.workdir):
        return True
    there = Run(Path(row.workdir))
    return run.submitted_at() == there.folder and not there.has_job(row.job_id)


def _will_run_in(run: Run, row: slurm.Row) -> bool:
    """Return whether a job that is not on the run's list yet, as after a plain `sbatch`, will continue the run."""
    script = Path(row.script.partition(" --ticket ")[0])
    if script.name.startswith(".submission_file_"):  # the launcher removes this file when it withdraws a job
        return _is_folder(run, row.workdir) and os.path.lexists(script)
    from_a_copy = Run(script.parent).exists() and not _is_folder(run, str(script.parent))
    return _is_folder(run, row.workdir) and not from_a_copy
