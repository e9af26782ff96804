"""Copies what one run has produced to where another run, or a later export, takes it from."""

import json
from pathlib import Path

from trainer.core import files


def has_final_model(run_dir: Path) -> bool:
    """Return whether `hf/` holds the model of the run's last step."""
    return (run_dir / "completed").exists() and (run_dir / "hf").is_dir()


def link_final_model(run_dir: Path, target: Path) -> None:
    """Give `target` the files that an export of the last step would have."""
    files.link_tree(run_dir / "hf", target)
    if (run_dir / "adapter").is_dir():
        files.link_tree(run_dir / "adapter", target / "adapter")


def copy_metrics(source: Path, fork: Path, step: int) -> None:
    """Begin a fork's metrics with those of its source run, up to `step`."""
    rows = (row for row in files.with_steps(files.read_rows(source / "metrics.jsonl")) if row["step"] <= step)
    files.write_atomic(fork / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
