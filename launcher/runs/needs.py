"""Finds the files of a run that other runs need, because those are pending or running."""

import os
from collections.abc import Iterator
from pathlib import Path

from launcher.runs import Run, registry, status
from launcher.runs.reward_files import strings_in
from trainer.core import yamlio
from trainer.core.errors import UserError
from trainer.records import catalog, snapshots

NOT_INPUTS = ("after", "from", "name", "runs_dir", "workdir")  # these may name a run without reading all of it


def of_others(run: Run, best_metric: str) -> dict[Path, str]:
    """Return the real paths of what is needed, each with the name of a run that needs it."""
    others = [other for other in registry.all_runs() if not other.folder.samefile(run.folder)]
    needed: dict[Path, str] = {}
    for other, now in zip(others, status.query(others), strict=True):
        if now.ended and not now.live_jobs:
            continue
        try:
            paths = list(_needed_by(other, run, best_metric))
        except UserError as error:
            problem = str(error).partition("\n")[0].partition(";")[0]
            raise UserError(
                f"{problem}, so what {other.name} needs of {run.name} is unknown; mend it, or cancel {other.name}"
            ) from None
        needed |= {Path(os.path.realpath(path)): other.name for path in paths}
    return needed


def _needed_by(other: Run, run: Run, best_metric: str) -> Iterator[Path]:
    record, config = other.record(), yamlio.load_file(other.config)
    needs = record.get("needs") or []
    for need in needs if isinstance(needs, list) else [needs]:
        match need:
            case {"run": str(folder), "point": str() | int() | None as point}:
                if point is not None and _is(run, folder):
                    yield from [run.folder / "hf"] if point == "last" else _saved_at(run, str(point), best_metric)
            case _:
                raise UserError(f"{other.folder}/run.json: has needs={needs!s:.80}, which is damaged")
    source, _, point = str(config.get("from") or "").rpartition("@")
    if source and _is(run, source):
        yield from _saved_at(run, point, best_metric)
    # Beside model.path and teacher.path, a reward's arguments or a command's may name a file of the run.
    roots = [os.path.realpath(run.folder / name) for name in (".", "checkpoints", snapshots.FOLDER)]
    for text in strings_in([value for key, value in config.items() if key not in NOT_INPUTS]):
        for word in {text, text.rpartition("=")[2]}:
            path = Path(os.path.realpath(Path(record.get("workdir", "/"), word))) if "\0" not in word else None
            if word and path and any(map(path.is_relative_to, roots)):
                yield path


def _is(run: Run, folder: str) -> bool:
    """Return whether a path names the run, or did so before the run was moved."""
    return os.path.realpath(folder) == os.path.realpath(run.folder) or Path(folder) == run.submitted_at()


def _saved_at(run: Run, point: str, best_metric: str) -> list[Path]:
    """Return the checkpoints and snapshots that `RUN@point` may stand for."""
    if point == "best":
        return catalog.best(run.folder / "checkpoints", best_metric)[:1] + snapshots.best(run.folder, best_metric)[:1]
    saved = snapshots.by_step(run.folder)
    return saved.get(int(point) if point.isdecimal() else max(saved, default=0), [])
