"""Reads a published checkpoint one slice at a time."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy
import torch
from safetensors import SafetensorError, safe_open

from trainer.core.errors import UserError
from trainer.models import Architecture, hub
from trainer.models.architecture import NESTED
from trainer.models.slices import TensorSlice
from trainer.weights import quantized, stacks

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
COMPARED_ROWS = 4096  # at a time


@dataclass(frozen=True, slots=True)
class Plain:
    """A tensor in a safetensors file, read as it is stored."""

    path: Path
    start: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read(self, index: tuple[slice, ...]) -> torch.Tensor:
        # Map the file again for each read. The pages of a permanent map would add up to the full model in this process.
        mapped = numpy.memmap(self.path, numpy.uint8, "r", self.start, (*self.shape, self.dtype.itemsize))
        return torch.from_numpy(numpy.array(mapped[index])).view(self.dtype)[..., 0]

    def equals(self, other: "Plain") -> bool:
        """Return whether two matrices have the same values, in whatever precisions they are stored."""
        rows = [(slice(start, start + COMPARED_ROWS),) for start in range(0, self.shape[0], COMPARED_ROWS)]
        return self.shape == other.shape and all(self.read(at).float().equal(other.read(at).float()) for at in rows)


def headers(folder: Path, source: str, key: str = "model.path") -> dict[str, Plain]:
    """Return every tensor in a model's files, by its stored name."""
    found = {}
    for path in hub.weight_files(folder, source, key):
        try:
            with safe_open(path, "pt"):  # safetensors checks the offsets but keeps them private
                entries = hub.header(path)
        except SafetensorError as error:
            raise UserError(f"{key}={source}: {path.name} is damaged ({error}); fetch it again") from None
        for name, entry in entries.items():
            if entry.dtype not in DTYPES:
                raise UserError(f"{key}={source}: has {name} as {entry.dtype}; use a model in BF16")
            found[name] = Plain(path, entry.start, entry.shape, DTYPES[entry.dtype])
    return found


def _never(name: str) -> bool:
    return False


class SafetensorsReader:
    """The tensors in a model's folder. Their names and shapes are checked against its architecture."""

    def __init__(self, folder: Path, source: str, architecture: Architecture, key: str = "model.path") -> None:
        self._setting = f"{key}={source}"
        found = headers(folder, source, key)
        if architecture.has_family and not architecture.prefix:  # a text model may keep the names of its wrapper
            found = {name.replace(NESTED, "model."): tensor for name, tensor in found.items()}
        if architecture.tied and (head := found.pop(architecture.published(architecture.head), None)):
            found.setdefault(architecture.published(architecture.embedding), head)  # either name may be the stored one
        try:
            stored = quantized.join(found, architecture.quantization)
        except ValueError as error:
            raise UserError(f"{self._setting}: {error}; fix the weights or config.json") from None
        self._unread: Callable[[str], bool] = _never
        self._tensors = {name: tensor for name, tensor in stored.items() if name.startswith(architecture.carried)}
        # The dtype is None for a tensor that is dequantised as it is read.
        self.carried: dict[str, tuple[tuple[int, ...], torch.dtype | None]] = {
            name: (tensor.shape, tensor.dtype if isinstance(tensor, Plain) else None)
            for name, tensor in self._tensors.items()
        }

        ours = {architecture.published(name): name for name in architecture.tensors}
        expected = dict(zip(ours, architecture.tensors.values(), strict=True))
        # Where each expert's matrices are, by their published names, if the checkpoint stacks them.
        self.stacked = stacks.places({name: tensor.shape for name, tensor in stored.items()}, architecture)
        stored = stacks.split(stored, self.stacked)
        for name, tensor in stored.items():
            if name.endswith("rotary_emb.inv_freq") or name in self.carried:  # transformers computes the former too
                continue
            if tensor.shape != expected.get(name):
                raise self._disagrees(f"{name} as {tensor.shape}", expected.get(name, "no such tensor"))
            if tensor.dtype.itemsize == 1:
                raise self._disagrees(f"{name} as {tensor.dtype} without scales", "a quantization_config and scales")
            self._tensors[ours[name]] = tensor
        for name in expected.keys() - stored:
            raise self._disagrees(f"no {name}", expected[name])

    @contextlib.contextmanager
    def leaving(self, unread: Callable[[str], bool]) -> Iterator[None]:
        """Inside the block, return NaN instead of reading the `unread` tensors, which the caller will overwrite."""
        self._unread = unread
        yield
        self._unread = _never

    def read(self, region: TensorSlice) -> torch.Tensor:
        """Return a slice as a new host tensor, in the stored precision or in one that holds the dequantised values.

        The text model's tensors are named as in `architecture.weights`, and carried ones as they are stored.
        """
        if self._unread(region.name):
            return torch.full((), torch.nan, device="cpu").expand(region.shape)
        tensor = self._tensors[region.name]
        return (
            tensor.read(region.index()) if region.size else torch.empty(region.shape, dtype=tensor.dtype, device="cpu")
        )

    def _disagrees(self, found: str, expected: object) -> UserError:
        return UserError(f"{self._setting}: has {found}, but its config.json implies {expected}; fix one of them")
