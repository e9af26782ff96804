"""Moves the rows of a mixture of experts: sums them by token, and reorders them between senders and experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainer.backends.ops.indexing import Map, bags, with_backward

BLOCK = 1024


def sum_by_index(values: Tensor, index: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """Return what `ops.indexing.sum_by_index` does, without first making a copy of `values` in `dtype`."""
    if not len(index):
        return values.new_zeros(count, *values.shape[1:], dtype=dtype)
    sums, width = values.new_empty(count, *values.shape[1:], dtype=dtype), values.shape[1:].numel()
    _sum[(count, triton.cdiv(width, BLOCK))](values.contiguous(), *bags(index, count + 1), sums, width, BLOCK)
    return sums


def regrouping(sizes: Tensor, device: torch.device) -> tuple[Map, Map]:
    """Return what `ops.indexing.regrouping` does. Each function is one gather, instead of a view for every run."""
    if 1 in sizes.shape:
        return (lambda rows: rows), (lambda rows: rows)
    there, back = _sources(sizes, device), _sources(sizes.T, device)

    def gather(index: Tensor, inverse: Tensor) -> Map:
        return lambda rows: with_backward(
            rows, lambda each: each.index_select(0, index), lambda grad: grad.index_select(0, inverse)
        )

    return gather(there, back), gather(back, there)


def _sources(sizes: Tensor, device: torch.device) -> Tensor:
    """Return the place that each row comes from, when runs of `sizes` rows go into the order of `sizes.T`."""
    lengths, count = sizes.T.flatten(), int(sizes.sum())
    shifts = sizes.flatten().cumsum(0).view(sizes.shape).T.flatten() - lengths.cumsum(0)
    shifts, lengths = torch.stack([shifts, lengths]).to(device, non_blocking=True)
    return torch.arange(count, device=device) + shifts.repeat_interleave(lengths, output_size=count)


@triton.jit
def _sum(
    values: tl.tensor, order: tl.tensor, starts: tl.tensor, sums: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for place in range(tl.load(starts + row), tl.load(starts + row + 1)):
        total += tl.load(values + tl.load(order + place) * width + columns, columns < width, 0.0).to(tl.float32)
    tl.store(sums + row * width + columns, total, columns < width)
