"""`export`: a checkpoint as a folder for transformers, written on this machine while the run may go on."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from launcher.config import settings
from launcher.config.settings import Training
from launcher.runs.fork import Fork
from trainer.core.errors import UserError


def export(spec: str, to: Path | None) -> Path:
    chosen = Fork.find(spec, key="")
    run = chosen.source
    target = (to or run.folder / "exports" / chosen.checkpoint.name).absolute()
    if os.path.lexists(target) and not (target.is_dir() and not any(target.iterdir())):
        raise UserError(f"{target}: exists, and would be replaced; remove it, or give another folder with --to")
    if importlib.util.find_spec("transformers") is None:
        raise UserError(f"{sys.executable}: has no transformers; install slurm-rl's `train` extra, which needs no GPU")
    config = settings.load(run.config)
    assert isinstance(config, Training)
    caches = {name: value for name, value in config.cluster.env.items() if name.startswith("HF_") and value}

    target.parent.mkdir(parents=True, exist_ok=True)
    # Links to its files, because the run may drop the checkpoint meanwhile.
    held = Path(
        tempfile.mkdtemp(prefix=".export-", dir=run.folder if os.access(run.folder, os.W_OK) else target.parent)
    )
    try:
        command: list[str | Path] = [
            sys.executable,
            "-P",
            "-m",
            "trainer.export",
            run.config,
            chosen.link_into(held),
            target,
        ]
        if code := subprocess.call(command, env=caches | dict(os.environ)):
            sys.exit(code)
    finally:
        shutil.rmtree(held, ignore_errors=True)
    return target
