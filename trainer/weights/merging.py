"""Adds a LoRA adapter's product to a weight, without losing it to rounding.

A bfloat16 weight is already on the grid of bfloat16 values, so rounding the sum to the nearest value would undo every
change below half a step, which is most of an early update. Stochastic rounding keeps the update on average.
"""

import functools
import zlib

import torch
from torch import Tensor

from trainer.models.slices import TensorSlice

CHUNK_ELEMENTS = 1 << 24  # merged at a time, which bounds the float32 temporaries
LONGEST_AXIS = 1 << 18
DROPPED_BITS = 16  # of a float32, when it becomes a bfloat16


def merge(
    values: Tensor, left: Tensor, right: Tensor, scale: float, region: TensorSlice, chunk: int = CHUNK_ELEMENTS
) -> Tensor:
    """Return `values + scale * left @ right`, in the precision of `values`. All three may have an axis of experts.

    `region` is the slice that `values` hold. The rounding depends only on the name and on each position,
    so every replica, layout, attempt and export gets the same weights from the same adapter, whatever the
    number of elements that are merged at a time, `chunk`.
    """
    add_product = torch.baddbmm if values.ndim == 3 else torch.addmm
    if values.dtype != torch.bfloat16:
        return add_product(values, left, right, alpha=scale)
    merged, rows = torch.empty_like(values), max(chunk * len(values) // values.numel(), 1)
    for start in range(0, len(values), rows):
        part = slice(start, start + rows)
        rights = right[part] if values.ndim == 3 else right
        exact = add_product(values[part].float(), left[part].float(), rights.float(), alpha=scale)
        noise = _noise(region.narrow(0, region.offset[0] + start, region.offset[0] + start + rows), values.device)
        # Adding noise to the bits that are then dropped rounds up with a probability equal to the remainder.
        merged[part] = exact.view(torch.int32).add_(noise).bitwise_and_(-1 << DROPPED_BITS).view(torch.float32)
    return merged


def _noise(region: TensorSlice, device: torch.device) -> Tensor:
    """Return a uniform 16-bit number for each element. As the XOR of one per axis, any two are independent."""
    first = zlib.crc32(region.name.encode()) % LONGEST_AXIS
    axes = []
    for axis, (offset, length) in enumerate(zip(region.offset, region.shape, strict=True)):
        numbers = _table(device)[axis, first + offset : first + offset + length]
        axes.append(numbers.view(length, *[1] * (len(region.shape) - axis - 1)))
    return functools.reduce(torch.bitwise_xor, axes)


@functools.cache
def _table(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    shape = (3, 2 * LONGEST_AXIS)
    return torch.randint(1 << DROPPED_BITS, shape, generator=generator, dtype=torch.int32, device="cpu").to(device)
