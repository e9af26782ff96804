"""One rank's files in a checkpoint.

Tensors are stored as boxes of the Hugging Face tensors, named `KIND/TENSOR@OFFSET`, so any layout can read any other's.
"""

import json
import shutil
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from trainer import files
from trainer.checkpoints import catalog
from trainer.errors import UserError
from trainer.models.pieces import Box
from trainer.samples import Sample

Index = dict[str, dict[str, Any]]  # file -> its checksum, and the tensors or samples in it


def key_of(kind: str, box: Box) -> str:
    return f"{kind}/{box.name}@{','.join(map(str, box.offset))}"


def write(folder: Path, rank: int, tensors: dict[str, Tensor], samples: list[dict[str, Any]]) -> Index:
    folder.mkdir(parents=True, exist_ok=True)
    tensor_file, sample_file = folder / f"rank-{rank:05}.safetensors", folder / f"rank-{rank:05}.samples.json"
    files.write_atomic(sample_file, json.dumps(samples))
    save_file(tensors, tensor_file)
    shutil.copymode(sample_file, tensor_file)
    files.sync(tensor_file)
    return {
        tensor_file.name: {
            "crc32": catalog.checksum(tensor_file),
            "tensors": {key: list(tensor.shape) for key, tensor in tensors.items()},
        },
        sample_file.name: {"crc32": catalog.checksum(sample_file), "samples": [sample["id"] for sample in samples]},
    }


def records(samples: Sequence[Sample]) -> list[dict[str, Any]]:
    return [dict(vars(sample)) for sample in samples]


def first_damaged(folder: Path, checksums: dict[str, int]) -> str | None:
    for name, expected in checksums.items():
        if not (folder / name).exists():
            return f"{name} is missing"
        if catalog.checksum(folder / name) != expected:
            return f"{name} fails its checksum"
    return None


def read_tensors(folder: Path, index: Index, wanted: Iterable[tuple[str, Box, Tensor]]) -> None:
    """Fill each wanted view from whichever stored boxes overlap it."""
    stored: dict[str, list[tuple[str, str, Box]]] = defaultdict(list)
    for file, entry in index.items():
        for key, shape in entry.get("tensors", {}).items():
            name, _, offset = key.rpartition("@")
            stored[name].append((file, key, Box(name, tuple(map(int, offset.split(","))), tuple(shape))))
    copies: dict[str, list[tuple[str, tuple[slice, ...], Tensor]]] = defaultdict(list)
    for kind, box, view in wanted:
        found = 0
        for file, key, source in stored[f"{kind}/{box.name}"]:
            if common := box.overlap(source):
                copies[file].append((key, common.index(source), view[common.index(box)]))
                found += common.size
        if found != box.size:
            raise UserError(f"model.path: {folder} holds another model, without all of {box.name}; use the same one")
    for file, parts in copies.items():
        with safe_open(folder / file, "pt") as opened:
            for key, where, target in parts:
                target.copy_(opened.get_slice(key)[where])


def read_samples(folder: Path, index: Index, ids: set[int]) -> list[Sample]:
    holders = [file for file, entry in index.items() if ids.intersection(entry.get("samples", ()))]
    found = [record for file in holders for record in json.loads((folder / file).read_bytes()) if record["id"] in ids]
    return [Sample(**record) for record in sorted(found, key=lambda record: record["id"])]
