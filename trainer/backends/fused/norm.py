"""RMSNorm, whose backward pass also adds the gradient that arrives along the residual connection."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS = 16  # a program of the backward pass sums the weight's gradient over this many rows


def norm_and_residual(hidden: Tensor, weight: Tensor, epsilon: float, zero_centred: bool) -> tuple[Tensor, Tensor]:
    """Return what `ops.norm.norm_and_residual` does."""
    return _Norm.apply(hidden.contiguous(), weight, epsilon, zero_centred)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, epsilon: float, zero_centred: bool) -> Any:
        size, normed = len(weight), torch.empty_like(hidden)
        block = triton.next_power_of_2(size)
        context.constants = (size, epsilon, zero_centred, block)
        context.warps = min(max(block // 512, 1), 16)
        _forward[(hidden.numel() // size,)](hidden, weight, normed, *context.constants, num_warps=context.warps)
        context.save_for_backward(hidden, weight)
        context.set_materialize_grads(False)
        return normed, hidden

    @staticmethod
    def backward(context: Any, *grads: Tensor | None) -> Any:
        hidden, weight = context.saved_tensors
        grad, d_residual = (each if each is None else each.contiguous() for each in grads)
        if grad is None:
            return d_residual, None, None, None
        rows, d_hidden = hidden.numel() // len(weight), torch.empty_like(hidden)
        programs = triton.cdiv(rows, ROWS)
        sums = weight.new_empty(programs, len(weight), dtype=torch.float32) if context.needs_input_grad[1] else None
        tensors = (hidden, weight, grad, d_residual, d_hidden, sums)
        _backward[(programs,)](*tensors, rows, *context.constants, ROWS, num_warps=context.warps)
        return d_hidden, sums if sums is None else sums.sum(0).type_as(weight), None, None


@triton.jit
def _forward(
    hidden: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    size: tl.tensor,
    epsilon: tl.tensor,
    ZERO_CENTRED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < size
    places = tl.program_id(0).to(tl.int64) * size + columns
    values = tl.load(hidden + places, inside, 0.0).to(tl.float32)
    gain = tl.load(weight + columns, inside, 0.0).to(tl.float32) + (1.0 if ZERO_CENTRED else 0.0)
    tl.store(normed + places, values * tl.rsqrt(tl.sum(values * values, 0) / size + epsilon) * gain, inside)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    hidden: tl.tensor,
    weight: tl.tensor,
    d_normed: tl.tensor,
    d_residual: tl.tensor,
    d_hidden: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    size: tl.tensor,
    epsilon: tl.tensor,
    ZERO_CENTRED: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < size
    gain = tl.load(weight + columns, inside, 0.0).to(tl.float32) + (1.0 if ZERO_CENTRED else 0.0)
    d_gain = tl.zeros([BLOCK], tl.float32)
    for step in range(tl.minimum(ROWS, rows - program * ROWS)):
        places = (program * ROWS + step) * size + columns
        values = tl.load(hidden + places, inside, 0.0).to(tl.float32)
        grad = tl.load(d_normed + places, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(values * values, 0) / size + epsilon)
        unit = values * scale
        d_gain += grad * unit
        grad *= gain
        grad = (grad - unit * (tl.sum(grad * unit, 0) / size)) * scale
        if d_residual is not None:
            grad += tl.load(d_residual + places, inside, 0.0).to(tl.float32)
        tl.store(d_hidden + places, grad, inside)
    if sums is not None:
        tl.store(sums + program * size + columns, d_gain, inside)
