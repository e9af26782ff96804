"""A Gated DeltaNet's causal convolution and its SiLU, in one pass forwards and one backwards, without a transpose."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TOKENS, CHANNELS = 32, 64  # the tile of one program


def convolve(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return what `ops.recurrent.convolve` does. It saves only its inputs."""
    return _Convolution.apply(inputs.contiguous(), weight.contiguous())


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        (tokens, channels), output = inputs.shape, torch.empty_like(inputs)
        context.grid = (triton.cdiv(tokens, TOKENS), triton.cdiv(channels, CHANNELS))
        context.sizes = (tokens, channels, weight.shape[1], TOKENS, CHANNELS)
        _forward[context.grid](inputs, weight, output, *context.sizes)
        context.save_for_backward(inputs, weight)
        return output

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Any:
        inputs, weight = context.saved_tensors
        d_inputs, sums = torch.empty_like(inputs), None
        if context.needs_input_grad[1]:
            sums = weight.new_empty(context.grid[0], *weight.T.shape, dtype=torch.float32)
        _backward[context.grid](inputs, weight, grads[0].contiguous(), d_inputs, sums, *context.sizes)
        return d_inputs, sums if sums is None else sums.sum(0).T.contiguous().type_as(weight)


@triton.jit
def _tile(values: tl.tensor, rows: tl.tensor, columns: tl.tensor, tokens: tl.tensor, channels: tl.tensor) -> tl.tensor:
    """Load a tile of [tokens, channels], with zeros beyond its edges."""
    inside = (rows >= 0) & (rows < tokens) & (columns < channels)
    return tl.load(values + rows * channels + columns, inside, 0.0).to(tl.float32)


@triton.jit
def _convolved(
    inputs: tl.tensor,
    weight: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    tokens: tl.tensor,
    channels: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros([rows.shape[0], columns.shape[1]], tl.float32)
    for tap in tl.static_range(WIDTH):
        factors = tl.load(weight + columns * WIDTH + tap, columns < channels, 0.0).to(tl.float32)
        total += factors * _tile(inputs, rows + (tap + 1 - WIDTH), columns, tokens, channels)
    return total


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    inputs: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    channels: tl.tensor,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    columns = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    total = _convolved(inputs, weight, rows, columns, tokens, channels, WIDTH)
    tl.store(output + rows * channels + columns, total * tl.sigmoid(total), (rows < tokens) & (columns < channels))


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    inputs: tl.tensor,
    weight: tl.tensor,
    d_output: tl.tensor,
    d_inputs: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    channels: tl.tensor,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Write a tile's gradient, and its part of the weight's gradient into `sums`, which is [tiles, width, channels]."""
    program = tl.program_id(0).to(tl.int64)
    rows = program * TOKENS + tl.arange(0, TOKENS)[:, None]
    columns = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    values = _tile(inputs, rows, columns, tokens, channels)
    gradient = tl.zeros([TOKENS, CHANNELS], tl.float32)
    for tap in tl.static_range(WIDTH):
        readers = rows + (WIDTH - 1 - tap)  # the tokens that see this tile through this tap
        total = _convolved(inputs, weight, readers, columns, tokens, channels, WIDTH)
        gate = tl.sigmoid(total)
        d_total = _tile(d_output, readers, columns, tokens, channels) * gate * (1 + total * (1 - gate))
        gradient += d_total * tl.load(weight + columns * WIDTH + tap, columns < channels, 0.0).to(tl.float32)
        if sums is not None:
            target = sums + (program * WIDTH + tap) * channels + columns
            tl.store(target, tl.sum(d_total * values, 0)[None, :], columns < channels)
    tl.store(d_inputs + rows * channels + columns, gradient, (rows < tokens) & (columns < channels))
