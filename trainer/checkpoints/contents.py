"""Lists the weights that a checkpoint holds, before any model is built."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from trainer.core import files
from trainer.records import catalog


def trained_weights(checkpoints: Iterable[Path]) -> set[str]:
    """Return the names of the weights in the first of these checkpoints whose index is undamaged."""
    for path in checkpoints:
        with contextlib.suppress(catalog.DamagedError, FileNotFoundError):
            if catalog.checksum(path / "index.json") == catalog.read_manifest(path)["index_crc32"]:
                index = files.read_json(path / "index.json")
                keys = (key for entry in index.values() for key in entry.get("tensors", ()))
                return {key.removeprefix("weight/").rpartition("@")[0] for key in keys if key.startswith("weight/")}
    return set()


def of_run(run_dir: Path) -> set[str]:
    """Return the names of the weights that a run has trained so far, or that its fork brings."""
    return trained_weights(catalog.listed(run_dir / "checkpoints") + catalog.listed(run_dir / "fork"))
