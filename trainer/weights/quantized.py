"""Dequantises any slice of a tensor that is stored as block-wise FP8 or as MXFP4."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

MXFP4_BLOCK = 32
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign


class Readable(Protocol):
    """A stored tensor from which slices can be read."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def read(self, index: tuple[slice, ...]) -> torch.Tensor: ...


@dataclass(frozen=True)
class Fp8:
    """An FP8 matrix, or a stack of them, with one scale per block. The last block along an axis may be incomplete."""

    values: Readable
    scales: Readable
    matrix_block: tuple[int, ...]
    dtype = torch.float32

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def block(self) -> tuple[int, ...]:
        return (1, *self.matrix_block) if len(self.shape) == 3 else self.matrix_block

    def fits(self) -> bool:
        """Return whether the values and the scales have the shapes and the type that the format requires."""
        blocks = tuple(-(-size // block) for size, block in zip(self.shape, self.block, strict=False))
        return len(self.shape) in (2, 3) and self.values.dtype == torch.float8_e4m3fn and self.scales.shape == blocks

    def read(self, index: tuple[slice, ...]) -> torch.Tensor:
        blocks, within = zip(*map(_covering, index, self.block), strict=True)
        scales = self.scales.read(blocks).float()
        for axis, block in enumerate(self.block):
            scales = scales.repeat_interleave(block, axis)
        return self.values.read(index).float().mul_(scales[within])


@dataclass(frozen=True)
class Mxfp4:
    """A tensor of [experts, inputs, outputs], stored as [experts, outputs, blocks, 16 bytes] with a scale per block."""

    values: Readable
    scales: Readable
    dtype = torch.bfloat16  # which holds every value exactly

    @property
    def shape(self) -> tuple[int, ...]:
        experts, outputs, blocks = self.scales.shape
        return experts, blocks * MXFP4_BLOCK, outputs

    def fits(self) -> bool:
        """Return whether the values and the scales have the shapes and the type that the format requires."""
        packed = self.values.dtype == self.scales.dtype == torch.uint8
        return packed and len(self.scales.shape) == 3 and self.values.shape == (*self.scales.shape, MXFP4_BLOCK // 2)

    def read(self, index: tuple[slice, ...]) -> torch.Tensor:
        experts, inputs, outputs = index
        blocks, within = _covering(inputs, MXFP4_BLOCK)
        numbers = torch.tensor([*E2M1, *(-number for number in E2M1)], dtype=self.dtype, device="cpu")
        pairs = torch.cartesian_prod(numbers, numbers).flip(1)  # a byte's low half comes first
        result = numbers.new_empty([part.stop - part.start for part in index])
        for expert, matrix in enumerate(result, experts.start):  # one at a time, to keep the temporaries small
            stored = (slice(expert, expert + 1), outputs, blocks)
            values = torch.nn.functional.embedding(self.values.read(stored)[0].int(), pairs).flatten(2)
            scales = self.scales.read(stored)[0].view(torch.float8_e8m0fnu).to(self.dtype)
            matrix.copy_(values.mul_(scales[..., None]).flatten(1)[:, within].T)
        return result


def _covering(part: slice, block: int) -> tuple[slice, slice]:
    """Return the blocks that contain `part`, and its position within them."""
    first = part.start // block
    return slice(first, -(-part.stop // block)), slice(part.start - first * block, part.stop - first * block)


def join(stored: Mapping[str, Readable], config: dict[str, Any] | None) -> dict[str, Readable]:
    """Return `stored` with each pair of values and scales joined into one tensor, under its unquantised name."""
    joined = dict(stored)
    if config is None:
        return joined
    fp8 = config["quant_method"] == "fp8"
    values_end, scales_end = ("", "_scale_inv") if fp8 else ("_blocks", "_scales")
    for name in (key.removesuffix(scales_end) for key in stored if key.endswith(scales_end)):
        if name + values_end not in stored:
            raise ValueError(f"has {name}{scales_end} but no {name}{values_end}")
        values, scales = joined.pop(name + values_end), joined.pop(name + scales_end)
        joined[name] = tensor = (
            Fp8(values, scales, tuple(config["weight_block_size"])) if fp8 else Mxfp4(values, scales)
        )
        if not tensor.fits():
            raise ValueError(
                f"has {name}{values_end} as {values.shape} of {values.dtype} with scales as {scales.shape}, which does "
                "not fit its quantization_config"
            )
    return joined
