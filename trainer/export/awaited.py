"""Provides what a chained run takes from the run ahead of it: a model, or the checkpoint of a fork.

`python -m trainer.export.awaited RUN_DIR POINT TARGET` is the job of an export that is queued behind a run.
"""

import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from trainer import settings
from trainer.config import Config
from trainer.core import files
from trainer.core.errors import FatalError, UserError
from trainer.records import catalog, followers, products, snapshots


def provide_model(path: str, heartbeat: Callable[[], None]) -> None:
    """Write the model that `path` names, if it is an export of another run that does not exist yet."""
    if wanted := followers.unwritten_export(path):
        export(*wanted, Path(path), heartbeat)


def provide_fork(config: Config) -> None:
    """Link the checkpoint of a fork that was submitted before it existed, and copy the metrics up to its step."""
    flag = config.run_dir / "fork" / followers.AWAITED
    if not (config.fork and flag.exists()):
        return
    source, _, point = config.fork.rpartition("@")
    checkpoint = _checkpoint(Path(source), point)
    shutil.rmtree(target := flag.with_name(checkpoint.name), ignore_errors=True)  # what a killed attempt has left
    files.link_tree(checkpoint, target)
    if not config.eval.only:
        products.copy_metrics(Path(source), config.run_dir, catalog.position_of(checkpoint)[0])
    flag.unlink()


def export(run_dir: Path, point: str, target: Path, heartbeat: Callable[[], None] = lambda: None) -> None:
    """Write a run's model at a step, or at `best`. Several runs may do that at once, and the first one's stays."""
    target.parent.mkdir(parents=True, exist_ok=True)
    work = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
    work.mkdir()
    try:
        is_last = point == str(files.read_json(run_dir / "run.json").get("steps"))
        if is_last and products.has_final_model(run_dir):
            products.link_final_model(run_dir, work / "model")
        else:
            from trainer.export.__main__ import main

            checkpoint = _checkpoint(run_dir, point)  # linked, because a run that goes on may delete it
            main(
                run_dir / "config.yaml", files.link_tree(checkpoint, work / checkpoint.name), work / "model", heartbeat
            )
        try:
            (work / "model").rename(target)
        except OSError:
            if not (target / "config.json").exists():
                raise
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _checkpoint(run_dir: Path, point: str) -> Path:
    if point == "best":
        found = snapshots.best(run_dir, settings.load(run_dir / "config.yaml")[0].best_metric)
    else:
        found = snapshots.by_step(run_dir).get(int(point), [])
    if found:
        return found[0]
    raise UserError(f"{run_dir}@{point}: that run has no such checkpoint; submit again with a step that it has kept")


if __name__ == "__main__":
    try:
        export(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
        print(f"the model is in {sys.argv[3]}")
    except (FatalError, OSError) as error:
        sys.exit(f"error: {error}")
