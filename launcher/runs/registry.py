"""Finds a run by its name, its directory or any of its job ids, from any folder."""

import contextlib
import json
import re
from pathlib import Path

from launcher import console, slurm
from launcher.config import paths
from launcher.runs import Run
from trainer.core import files, secrets, yamlio
from trainer.core.errors import UserError
from trainer.core.schema import suggest
from trainer.settings import absolute


def _index() -> Path:
    return paths.state_home() / "runs.jsonl"


def remember(run: Run) -> None:
    """Add a run to the user's index, so that its name works from any folder."""
    try:
        _index().parent.mkdir(parents=True, exist_ok=True)
        files.append_line(_index(), json.dumps({"version": 1, "run_dir": str(run.folder)}))
    except OSError as error:
        console.notice(f"{_index()} cannot be written ({error.strerror}), so refer to the run by its directory")


def all_runs() -> list[Run]:
    """Return the runs in ./runs and those that this user has submitted, oldest first."""
    nearby = sorted(map(str, Path.cwd().glob("runs/*")))
    rows = files.parse_rows(files.read_lines(_index()))
    indexed = [folder for row in rows if isinstance(folder := row.get("run_dir"), str) and "\0" not in folder]
    renamed = _renamed({folder for folder in indexed if not Run(Path(folder)).exists()}, {*indexed})
    unique: dict[tuple[int, int], Run] = {}
    for folder in dict.fromkeys(reversed([*nearby, *(renamed.get(folder, folder) for folder in indexed)])):
        if (run := Run(Path(folder))).exists():
            found = run.folder.stat()
            unique[found.st_dev, found.st_ino] = _at(run.folder)
    return list(reversed(unique.values()))


def _renamed(missing: set[str], known: set[str]) -> dict[str, str]:
    """Return the new path of each of the missing runs that has been renamed within its folder."""
    found = {}
    for parent in {Path(folder).parent for folder in missing}:
        with contextlib.suppress(OSError):
            for folder in parent.iterdir():
                if str(folder) not in known and (before := str(Run(folder).submitted_at())) in missing:
                    found[before] = str(folder)
    return found


def current(run: Run) -> Run:
    """Return the run at its present path, which differs if it has been moved since this command found it."""
    if run.exists():
        return run
    return next((other for other in all_runs() if other.submitted_at() == run.folder), run)


def _at(folder: Path) -> Run:
    """Return the run in `folder`. A link such as `runs/latest` is resolved, since jobs carry the real folder's name."""
    return Run(folder.resolve() if folder.is_symlink() else folder)


def readable() -> list[Run]:
    """Return all runs whose record can be read, and print a notice for each of the others."""
    runs = []
    for run in all_runs():
        try:
            run.record()
            runs.append(run)
        except UserError as error:
            console.notice(str(error))
    return runs


def find(spec: str, *, to_change: bool = False) -> Run:
    """Return the run with this name, directory or job id.

    If several match, that is an error when `to_change` is set. Otherwise the latest is returned.
    """
    run = _find(spec, to_change)
    with contextlib.suppress(UserError, OSError):  # whatever is printed about the run must not show its secrets
        secrets.learn(yamlio.load_file(run.config))
    return run


def _find(spec: str, to_change: bool) -> Run:
    here = Path.cwd()
    for folder in (absolute(spec, here), absolute(f"runs/{spec}", here)):
        if Run(Path(folder)).exists():
            return _at(Path(folder))
    runs = all_runs()
    found = [run for run in runs if run.name == spec]
    found = [run for run in found if run.folder.is_relative_to(here)] or found
    if not found and re.fullmatch(r"[0-9]{1,10}", spec):
        rows = (slurm.accounts([spec]) or {}).get(spec) or slurm.queue(f"--jobs={spec}") or []
        found = [_at(Path(row.workdir)) for row in rows[-1:] if Run(Path(row.workdir)).exists()]
    if not any(run.name == spec or run.has_job(spec) for run in found):  # another run may have taken its old path
        found = [run for run in runs if run.has_job(spec)] or found
    if not found:
        remedy = suggest(spec, [run.name for run in runs]) or "`status` lists them"
        raise UserError(f"{spec}: is not a run's name, directory or job id; {remedy}")
    if len(found) > 1:
        if to_change:
            raise UserError(f"{spec}: could be {' or '.join(str(run.folder) for run in found)}; give its directory")
        console.notice(f"{len(found)} runs match {spec}; showing the latest, {found[-1].folder}")
    return found[-1]
