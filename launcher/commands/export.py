"""`export`: writes a checkpoint as a Hugging Face model. It runs on this machine, while the run may continue."""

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


def new_folder(target: Path) -> Path:
    """Return the absolute path of an export's folder, which must be absent or empty."""
    target = target.absolute()
    if os.path.lexists(target) and not (target.is_dir() and not any(target.iterdir())):
        raise UserError(f"{target}: exists, and would be replaced; remove it, or choose another folder with --to")
    return target


def export_checkpoint(spec: str, to: Path | None, *, adapter_only: bool = False) -> Path:
    """Export the checkpoint that `spec` (RUN, RUN@STEP or RUN@best) names, and return the new folder."""
    chosen = Fork.find(spec, key="")
    run = chosen.source
    target = new_folder(to or run.folder / "exports" / (chosen.checkpoint.name + "-adapter" * adapter_only))
    if importlib.util.find_spec("transformers") is None:
        raise UserError(f"{sys.executable}: has no transformers; install slurm-rl's `train` extra, which needs no GPU")
    config = settings.load(run.config)
    assert isinstance(config, Training)
    if adapter_only and not config.lora.rank:
        raise UserError(f"--adapter-only: {run.name} has lora.rank=0, so it has no adapter; remove the flag")
    caches = {name: value for name, value in config.cluster.env.items() if name.startswith("HF_") and value}

    target.parent.mkdir(parents=True, exist_ok=True)
    # Work on hard links to the checkpoint's files, because the run may delete the checkpoint in the meantime.
    links = Path(
        tempfile.mkdtemp(prefix=".export-", dir=run.folder if os.access(run.folder, os.W_OK) else target.parent)
    )
    try:
        command: list[str | Path] = [
            sys.executable,
            "-P",
            "-m",
            "trainer.export",
            run.config,
            chosen.link_into(links),
            target,
            *["--adapter-only"] * adapter_only,
        ]
        if code := subprocess.call(command, env=caches | dict(os.environ)):
            sys.exit(code)
    finally:
        shutil.rmtree(links, ignore_errors=True)
    return target
