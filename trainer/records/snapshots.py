"""Weights-only snapshots. One is a checkpoint in `snapshots/` that lacks the optimizer's state and the samples.

It can be exported and evaluated, but a run cannot train on from it.
"""

import json
import os
import shutil
import struct
from pathlib import Path
from typing import IO, Any

from trainer.core import files
from trainer.records import catalog

FOLDER = "snapshots"
PREFIX = "weight/"  # of the tensors that a snapshot keeps
BLOCK_BYTES = 1 << 24
HEADER_LENGTH = struct.Struct("<Q")  # a safetensors file has this, then a JSON header, and then the tensors' bytes


def by_step(run_dir: Path) -> dict[int, list[Path]]:
    """Return the checkpoints and snapshots of a run's finished steps. A step's checkpoint comes before its snapshot."""
    found: dict[int, list[Path]] = {}
    for path in (path for folder in ("checkpoints", "fork", FOLDER) for path in catalog.listed(run_dir / folder)):
        step, stage = catalog.position_of(path)
        if not stage:
            found.setdefault(step, []).append(path)
    return found


def best(run_dir: Path, metric: str) -> list[Path]:
    """Return a run's checkpoints and snapshots that have this metric, the best first.

    In a tie the earlier step wins, and a checkpoint wins over the snapshot of its step.
    """
    every = [path for folder in ("checkpoints", FOLDER) for path in catalog.listed(run_dir / folder)]
    return catalog.ranked(sorted(every, key=catalog.position_of), metric)


def weight_bytes(checkpoint: Path) -> int:
    """Return the size of the weights in a checkpoint."""
    total = 0
    for file in checkpoint.glob("*.safetensors"):
        with file.open("rb") as stream:
            total += sum(end - start for start, end in (each["data_offsets"] for each in _weights(stream).values()))
    return total


def write(checkpoint: Path, target: Path) -> None:
    """Write the snapshot of a checkpoint, which must have been verified, since the copy gets new checksums."""
    manifest, draft, index = catalog.read_manifest(checkpoint), target.with_name(f".{target.name}.draft"), {}
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        for name, entry in files.read_json(checkpoint / "index.json").items():
            if shapes := {key: shape for key, shape in entry.get("tensors", {}).items() if key.startswith(PREFIX)}:
                _copy_weights(checkpoint / name, draft / name)
                index[name] = {"crc32": catalog.checksum(draft / name), "tensors": shapes}
        catalog.commit(draft, target, manifest | {catalog.WEIGHTS_ONLY: True}, index)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _weights(stream: IO[bytes]) -> dict[str, Any]:
    """Read a safetensors file's header, and return the weights' entries in the order of their bytes."""
    try:
        (length,) = HEADER_LENGTH.unpack(stream.read(HEADER_LENGTH.size))
        header = json.loads(stream.read(min(length, os.fstat(stream.fileno()).st_size, 100_000_000)))
        entries = [(key, entry) for key, entry in header.items() if key.startswith(PREFIX)]
        return dict(sorted(entries, key=lambda item: item[1]["data_offsets"]))
    except (struct.error, ValueError, KeyError):
        raise catalog.DamagedError(f"{Path(stream.name).name} has no readable header") from None


def _copy_weights(source: Path, target: Path) -> None:
    target.touch()
    shutil.copymode(source, target)
    with source.open("rb") as old, target.open("wb") as new:
        entries, header, size = _weights(old), {}, 0
        data_start = old.tell()
        for key, entry in entries.items():
            start, end = entry["data_offsets"]
            header[key] = entry | {"data_offsets": [size, size + end - start]}
            size += end - start
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        new.write(HEADER_LENGTH.pack(len(text)) + text)
        for start, end in (entry["data_offsets"] for entry in entries.values()):
            old.seek(data_start + start)
            for offset in range(start, end, BLOCK_BYTES):
                new.write(old.read(min(BLOCK_BYTES, end - offset)))
    files.sync(target)
