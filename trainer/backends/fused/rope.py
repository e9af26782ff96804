"""Splits grouped-query attention's projection, and normalises and rotates its queries and keys in one pass each."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainer.backends.ops.rope import HeadNorms, Rotation

HEADS = 8  # the most heads that one program takes
TOKENS = 16  # a program of the backward pass sums the norm's gradient over this many tokens


def rotated_heads(
    heads: Tensor, counts: Sequence[int], rotation: Rotation, norms: HeadNorms | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return what `ops.rope.rotated_heads` does."""
    return _Heads.apply(heads.contiguous(), counts, rotation, *(norms or (None, None, 0.0, False)))


class _Heads(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        heads: Tensor,
        counts: Sequence[int],
        rotation: Rotation,
        query_weight: Tensor | None,
        key_weight: Tensor | None,
        epsilon: float,
        zero_centred: bool,
    ) -> Any:
        half = heads.shape[2] // 2
        assert rotation.cos.shape == (len(heads), 1, half), "every channel of a head must be rotated"
        context.tables = (rotation.cos.contiguous(), rotation.sin.contiguous())
        context.constants = (epsilon, zero_centred, rotation.interleaved, half, triton.next_power_of_2(half), HEADS)
        *parts, value = heads.split(list(counts), 1)
        results = [heads.new_empty(part.shape) for part in parts]
        for part, weight, result in zip(parts, (query_weight, key_weight), results, strict=True):
            sizes = (heads.shape[1:].numel(), part.shape[1])
            _forward[(len(heads), triton.cdiv(part.shape[1], HEADS))](
                part, weight, *context.tables, result, *sizes, *context.constants
            )
        context.save_for_backward(None if query_weight is None else heads, query_weight, key_weight)
        return *results, value.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Any:
        heads, *weights = context.saved_tensors
        (tokens, _, size), counts = grads[0].shape, [grad.shape[1] for grad in grads]
        d_heads = grads[0].new_empty(tokens, sum(counts), size)
        parts, d_parts = [None, None] if heads is None else heads.split(counts, 1), d_heads.split(counts, 1)
        d_parts[2].copy_(grads[2])
        d_weights = []
        for index, weight in enumerate(weights):
            grid = (triton.cdiv(tokens, TOKENS), triton.cdiv(counts[index], HEADS))
            sums = weight.new_empty(*grid, size, dtype=torch.float32) if context.needs_input_grad[3 + index] else None
            tensors = (parts[index], weight, *context.tables, grads[index].contiguous(), d_parts[index], sums)
            _backward[grid](*tensors, tokens, sum(counts) * size, counts[index], *context.constants, TOKENS)
            d_weights.append(sums if sums is None else sums.sum((0, 1)).type_as(weight))
        return d_heads, None, None, *d_weights, None, None


@triton.jit
def _forward(
    heads: tl.tensor,
    weight: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    rotated: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    epsilon: tl.tensor,
    ZERO_CENTRED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    pair = tl.arange(0, PAIRS)[None, :]
    inside = (head < count) & (pair < HALF)
    left = 2 * pair if INTERLEAVED else pair
    right = left + (1 if INTERLEAVED else HALF)
    source = heads + token * stride + head * 2 * HALF
    first = tl.load(source + left, inside, 0.0).to(tl.float32)
    second = tl.load(source + right, inside, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + epsilon)[:, None]
        first *= scale * (tl.load(weight + left, pair < HALF, 0.0).to(tl.float32) + (1.0 if ZERO_CENTRED else 0.0))
        second *= scale * (tl.load(weight + right, pair < HALF, 0.0).to(tl.float32) + (1.0 if ZERO_CENTRED else 0.0))
    cos = tl.load(cosines + token * HALF + pair, pair < HALF, 0.0).to(tl.float32)
    sin = tl.load(sines + token * HALF + pair, pair < HALF, 0.0).to(tl.float32)
    target = rotated + (token * count + head) * 2 * HALF + pair
    tl.store(target, first * cos - second * sin, inside)
    tl.store(target + HALF, second * cos + first * sin, inside)


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    heads: tl.tensor,
    weight: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    d_rotated: tl.tensor,
    d_heads: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    epsilon: tl.tensor,
    ZERO_CENTRED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    pair = tl.arange(0, PAIRS)[None, :]
    inside = (head < count) & (pair < HALF)
    left = 2 * pair if INTERLEAVED else pair
    right = left + (1 if INTERLEAVED else HALF)
    if weight is not None:
        first_gain = tl.load(weight + left, pair < HALF, 0.0).to(tl.float32) + (1.0 if ZERO_CENTRED else 0.0)
        second_gain = tl.load(weight + right, pair < HALF, 0.0).to(tl.float32) + (1.0 if ZERO_CENTRED else 0.0)
    d_first_gain = tl.zeros([HEADS, PAIRS], tl.float32)
    d_second_gain = tl.zeros([HEADS, PAIRS], tl.float32)
    for step in range(tl.minimum(TOKENS, tokens - program * TOKENS)):
        token = program * TOKENS + step
        cos = tl.load(cosines + token * HALF + pair, pair < HALF, 0.0).to(tl.float32)
        sin = tl.load(sines + token * HALF + pair, pair < HALF, 0.0).to(tl.float32)
        source = d_rotated + (token * count + head) * 2 * HALF + pair
        d_lower = tl.load(source, inside, 0.0).to(tl.float32)
        d_upper = tl.load(source + HALF, inside, 0.0).to(tl.float32)
        d_first = d_lower * cos + d_upper * sin
        d_second = d_upper * cos - d_lower * sin
        place = token * stride + head * 2 * HALF
        if weight is not None:
            first = tl.load(heads + place + left, inside, 0.0).to(tl.float32)
            second = tl.load(heads + place + right, inside, 0.0).to(tl.float32)
            scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + epsilon)[:, None]
            first *= scale
            second *= scale
            d_first_gain += d_first * first
            d_second_gain += d_second * second
            d_first *= first_gain
            d_second *= second_gain
            mean = (tl.sum(d_first * first + d_second * second, 1) / (2 * HALF))[:, None]
            d_first = (d_first - first * mean) * scale
            d_second = (d_second - second * mean) * scale
        tl.store(d_heads + place + left, d_first, inside)
        tl.store(d_heads + place + right, d_second, inside)
    if sums is not None:
        target = sums + (program * tl.num_programs(1) + tl.program_id(1)) * 2 * HALF
        tl.store(target + left, tl.sum(d_first_gain, 0)[None, :], pair < HALF)
        tl.store(target + right, tl.sum(d_second_gain, 0)[None, :], pair < HALF)
