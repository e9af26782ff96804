"""Decides what `clean` does with each checkpoint and snapshot of a stopped run, and does it."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from launcher.config.settings import Training
from launcher.runs import Run, disk, needs
from trainer.core.errors import UserError
from trainer.records import catalog, snapshots

LEFTOVERS = (
    *(f"{folder}/.step-*" for folder in ("checkpoints", "fork", snapshots.FOLDER)),
    *("checkpoints/damaged-*", ".hf.draft", ".adapter.draft"),
)
RESUME_POINT = "`resume` continues from it"

Verb = Literal["remove", "reduce", "keep"]  # to reduce a checkpoint is to replace it with its snapshot


@dataclass(frozen=True)
class Action:
    """What is to happen to one folder."""

    verb: Verb
    path: Path
    reason: str
    freed: int = 0  # bytes


def plan(run: Run, config: Training, *, completed: bool, abandon: bool, keep_weights: bool) -> list[Action]:
    """Return an action for each folder that `clean` looks at. Nothing is changed."""
    needed, actions = needs.of_others(run, config.best_metric), []
    for verb, path, reason in _wishes(run, config, completed, abandon, keep_weights):
        real = Path(os.path.realpath(path))
        users = (name for each, name in needed.items() if each.is_relative_to(real) or real.is_relative_to(each))
        if verb != "keep" and (user := next(users, None)):
            verb, reason = "keep", f"{user} needs it"
        freed = 0 if verb == "keep" else sum(file.st_size for file in disk.files_in(path) if file.st_nlink == 1)
        if verb == "reduce" and not _snapshot_of(path).exists():
            with _explaining_damage(path):
                freed -= snapshots.weight_bytes(path)
            if freed <= 0:
                verb, reason, freed = "keep", "another run has links to its files, so nothing would be freed", 0
        actions.append(Action(verb, path, reason, freed))
    return actions


def _wishes(
    run: Run, config: Training, completed: bool, abandon: bool, keep_weights: bool
) -> Iterator[tuple[Verb, Path, str]]:
    """Yield what would be done with each folder if no other run needed it."""
    own, forked, kept = (catalog.listed(run.folder / name) for name in ("checkpoints", "fork", snapshots.FOLDER))
    ends = [path for path in own if not catalog.position_of(path)[1]]
    ranked = snapshots.best(run.folder, config.best_metric)  # a step may be there twice, once as a snapshot
    names = list(dict.fromkeys(path.name for path in ranked))[: config.checkpoint.keep_best]
    best = [path for path in own if path.name in names]
    # An earlier `clean` may have reduced the last step of a completed run, and left an older one that was needed then.
    reduced = completed and kept and ends and catalog.position_of(kept[0]) > catalog.position_of(ends[0])
    newest = [] if reduced else ends[:1]
    worthy = dict.fromkeys(best, "one of the best steps") | dict.fromkeys(newest, "the newest step")
    # A fork that lost the checkpoint from which it starts would train from the base model instead.
    resume_point = [] if completed or (abandon and own) else (own + forked)[:1]
    for path in own + forked:
        if path in resume_point:
            yield "keep", path, RESUME_POINT
        elif path in worthy and keep_weights:
            yield "reduce", path, f"{worthy[path]}, whose weights stay in {snapshots.FOLDER}/"
        else:
            yield "remove", path, worthy.get(path, "an old checkpoint" if path in own else "where the run started")
    for path in kept:
        yield ("keep", path, "weights only") if keep_weights else ("remove", path, "weights only")
    for path in (path for pattern in LEFTOVERS for path in sorted(run.folder.glob(pattern))):
        yield "remove", path, "damaged or incomplete"
    if not resume_point and (completed or abandon) and (run.folder / "compiled").exists():
        yield "remove", run.folder / "compiled", "compile caches for further attempts"


def carry_out(actions: Sequence[Action]) -> None:
    """Apply a plan. What is to be relied on afterwards is verified before anything is removed."""
    for action in actions:
        if action.verb == "reduce" or action.reason == RESUME_POINT:
            with _explaining_damage(action.path):
                catalog.verified(action.path)
    # These come first, because a snapshot needs space before its checkpoint goes.
    for action in actions:
        if action.verb == "remove":
            _remove(action.path)
    for action in actions:
        if action.verb == "reduce":
            try:
                catalog.verified(_snapshot_of(action.path))
            except catalog.DamagedError:  # or missing
                snapshots.write(action.path, _snapshot_of(action.path))
            _remove(action.path)


def _snapshot_of(checkpoint: Path) -> Path:
    return checkpoint.parents[1] / snapshots.FOLDER / checkpoint.name


def _remove(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    if catalog.NAME.fullmatch(path.name):  # half of it must never pass for a checkpoint
        path = path.rename(path.with_name(f".{path.name}.{os.urandom(4).hex()}"))
    shutil.rmtree(path)


@contextlib.contextmanager
def _explaining_damage(checkpoint: Path) -> Iterator[None]:
    try:
        yield
    except catalog.DamagedError as error:
        raise UserError(
            f"{checkpoint}: is damaged ({error}), so nothing was removed; restore or delete it, then run `clean` again"
        ) from None
