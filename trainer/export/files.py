"""Writes safetensors files one tensor at a time, in any order. The library needs all tensors in memory at once."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import _TYPES
from torch import Tensor

from trainer.weights.stacks import Place

CODES = {dtype: code for code, dtype in _TYPES.items()}


class Entry(NamedTuple):
    """The shape and the type of a tensor in a file."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class TensorFile:
    """A safetensors file. Its header is written at once, and its tensors by `write`."""

    def __init__(self, path: Path, entries: Mapping[str, Entry]) -> None:
        self.path, self._entries = path, entries
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        self._starts, end = {}, 0
        for name, entry in sorted(entries.items(), key=lambda item: -item[1].dtype.itemsize):  # keeps each aligned
            self._starts[name], end = end, end + entry.nbytes
            header[name] = {
                "dtype": CODES[entry.dtype],
                "shape": entry.shape,
                "data_offsets": [end - entry.nbytes, end],
            }
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        self._data = path.write_bytes(len(text).to_bytes(8, "little") + text)

    def write(self, name: str, tensor: Tensor) -> None:
        entry = self._entries[name]
        assert tensor.shape == entry.shape, name
        with self.path.open("r+b") as stream:
            stream.seek(self._data + self._starts[name])
            stream.write(_bytes(tensor.to("cpu", entry.dtype).contiguous()))

    def write_in_stack(self, place: Place, matrix: Tensor) -> None:
        """Write one expert's matrix, in one write.

        In a transposed stack, its rows alternate with those of the expert's other matrix, so both are written again.
        """
        (_, rows, columns), dtype = self._entries[place.stack]
        first = place.expert * rows * columns + (0 if place.transposed else place.first_output * columns)
        start = self._data + self._starts[place.stack] + first * dtype.itemsize
        with self.path.open("r+b") as stream:
            if place.transposed:
                both = torch.zeros(rows, columns, dtype=dtype, device="cpu")  # the file may still end before it
                stream.seek(start)
                stream.readinto(_bytes(both))
                both[:, place.first_output : place.first_output + len(matrix)] = matrix.T
                matrix = both
            stream.seek(start)
            stream.write(_bytes(matrix.to("cpu", dtype).contiguous()))


def _bytes(tensor: Tensor) -> memoryview:
    """Return the memory of a contiguous host tensor."""
    return tensor.view(-1).view(torch.uint8).numpy().data


def shard(entries: Mapping[str, Entry], limit: int) -> dict[str, dict[str, Entry]]:
    """Split the tensors into files of about `limit` bytes, and return them under transformers' file names."""
    shards: list[dict[str, Entry]] = []
    held = 0
    for name, entry in entries.items():
        if not shards or held + entry.nbytes > limit:
            shards.append({})
            held = 0
        shards[-1][name] = entry
        held += entry.nbytes
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": part for number, part in enumerate(shards, 1)}
