"""Prints tables, the status of runs, and the list of recipes and profiles."""

import os
import sys
import time
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

import click
from rich.cells import cell_len

from launcher import console
from launcher.config import duration, paths
from launcher.runs import account, disk
from launcher.runs.attempts import AttemptStatus, Failure
from launcher.runs.status import Status

COLOURS = {"pending": "yellow", "running": "cyan", "completed": "green", "passed": "green", "failed": "red"}


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print rows as aligned columns. Cells are never truncated or wrapped, so that paths can be copied."""
    lines = [header, *(["-" if cell is None else console.plain(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    for line in lines:
        cells = [cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        print("  ".join(click.style(cell, COLOURS.get(cell.rstrip())) if coloured else cell for cell in cells).rstrip())


def recipes_and_profiles() -> None:
    """Print the name of each recipe and cluster profile, with the first sentence of its opening comment."""
    for kind, key in (("recipes", "recipe"), ("clusters", "cluster")):
        names = paths.names(kind)
        for name in names:
            lines = paths.find(kind, key, name, Path.cwd()).read_text("utf-8-sig", "replace").splitlines()
            comment = " ".join(line[1:].strip() for line in takewhile(lambda line: line.startswith("#"), lines))
            summary = comment.partition(". ")[0].rstrip(".")
            print(console.plain(f"{key}={name:{max(map(len, names))}}  {summary}".rstrip()))


def _step(status: Status) -> str | None:
    return None if status.steps is None else f"{status.step}/{status.steps}"


def _reward(status: Status) -> str | None:
    reward = (status.evaluation or {}).get("eval/reward", status.reward)
    return None if reward is None else f"{reward:.3f}"


def _evaluation(status: Status) -> str | None:
    """Return an evaluation's main results beside its reward."""
    forms = {"reward/acc": "acc {:.3f}", "response_length": "length {:.0f}", "truncated_share": "truncated {:.0%}"}
    results = status.evaluation or {}
    return ", ".join(form.format(results[f"eval/{name}"]) for name, form in forms.items() if f"eval/{name}" in results)


def _reason(status: Status) -> str | None:
    if status.failure:
        return status.failure.cause
    causes = ", ".join(finding.cause for finding in status.diagnosis or [])
    return status.reason or (f"not learning: {causes}" if causes else None)


def _left(status: Status) -> str | None:
    return None if status.seconds_left is None else duration.readable(status.seconds_left)


def _clock(unix: int | None) -> str | None:
    return None if unix is None else time.strftime("%m-%d %H:%M:%S", time.localtime(unix))


def _expected(status: Status) -> str | None:
    if status.expected_start:
        return f"start {_clock(status.expected_start)}"
    return f"end {_clock(status.expected_end)}" if status.expected_end else None


def _gpu_hours(status: Status) -> str:
    text = f"{status.gpu_hours:.2f}" + (f" of at most {status.max_gpu_hours:g}" if status.max_gpu_hours else "")
    if status.kept_share is None or account.rows(status.account):
        return text
    return f"{text} ({status.kept_share:.0%} in training steps; the rest is start-up, shutdown and any lost steps)"


def _size(status: Status) -> str | None:
    if not status.disk:
        return None
    parts = ", ".join(f"{part} {disk.readable(status.disk[part])}" for part in disk.PARTS if status.disk[part])
    return disk.readable(status.disk["total"]) + f" ({parts})" * bool(parts)


def _attempt_row(a: AttemptStatus) -> tuple[object, ...]:
    times = _clock(a.start), _clock(a.end)
    return a.attempt, a.job_id, a.gpus or None, a.nodes, *times, a.cause, a.slurm_state, a.steps_gained, a.log


def explain(failure: Failure) -> str:
    """Return a failure as one line: its cause, where it happened, and the error."""
    where = "" if failure.rank is None else f" in rank {failure.rank}" + (f" on {failure.node}" if failure.node else "")
    return f"{failure.cause}{where}: {failure.error}"


def overview(statuses: Sequence[Status]) -> None:
    """Print a table with one row per run."""
    rows = [(s.run, s.state, s.job_id, _step(s), _reward(s), _left(s), _expected(s), _reason(s)) for s in statuses]
    print_table(("RUN", "STATE", "JOB", "STEP", "REWARD", "LEFT", "EXPECTED", "REASON"), rows)


def details(status: Status) -> None:
    """Print one run's state, diagnosis, gates, account and attempts."""
    failed = status.state == "failed"
    unknown = "Slurm has no estimate of the start" if status.state == "pending" else None
    lines = {
        "run": f"{status.run} ({status.run_dir})",
        "state": status.state + (f" ({status.reason})" if status.reason and not failed else ""),
        "job": f"{status.job_id} (cluster={status.cluster})",
        "from": status.parent,
        "step": _step(status),
        "reward": _reward(status),
        "evaluation": _evaluation(status),
        "time left": _left(status),
        "expected": _expected(status) or unknown,
        "GPU-hours": _gpu_hours(status),
        "size": _size(status),
        "failure": status.failure and explain(status.failure),
        "no retry": status.reason if failed else None,
    }
    for label, text in lines.items():
        if text:
            print(f"{label:10} {console.plain(text)}")
    for finding in status.diagnosis or []:
        print(console.plain(f"\nnot learning: {finding.message}\n{'':14}{finding.remedy}"))
    if status.gates:
        print()
        print_table(("GATE", "VERDICT", "VALUE"), [(one.gate, one.word, one.finding) for one in status.gates])
    if parts := account.rows(status.account):
        print()
        spent = [(label, f"{hours:z9.3f}", f"{share:z6.1%}") for label, hours, share in parts]
        print_table(("SPENT ON", "GPU-HOURS", " SHARE"), spent)
    if not status.attempts:
        return
    print()
    rows = list(map(_attempt_row, status.attempts))
    print_table(("ATTEMPT", "JOB", "GPUS", "NODES", "START", "END", "CAUSE", "SLURM", "STEPS", "LOG"), rows)
    for attempt in status.attempts:
        failure = [explain(attempt.failure)] if attempt.failure and attempt.failure != status.failure else []
        excluded = [f"node {attempt.excluded} is excluded from later attempts"] if attempt.excluded else []
        for text in (*attempt.notices, *failure, *excluded):
            print(f"attempt {attempt.attempt}: {console.plain(text)}")
    if larger := [each for each in status.attempts if (each.allocated_gpus or 0) - each.service_gpus > each.gpus > 0]:
        last = larger[-1]
        print(
            f"Slurm allocated {last.allocated_gpus} GPUs for the {last.gpus} rank(s) of attempt {last.attempt}, and "
            f"only the ranks{' and the services' * bool(last.service_gpus)} count towards the GPU-hours above"
        )
