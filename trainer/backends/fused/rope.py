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
        half, turned = heads.shape[2] // 2, rotation.cos.shape[2]  # the pairs of channels, and those that are rotated
        assert rotation.cos.shape[:2] == (len(heads), 1), "every token must have one row of angles"
        context.tables = (rotation.cos.contiguous(), rotation.sin.contiguous())
        pairs = (turned, half, triton.next_power_of_2(half))
        context.constants = (epsilon, zero_centred, rotation.interleaved, *pairs, HEADS)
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
def _channels(pair: tl.tensor, INTERLEAVED: tl.constexpr, TURNED: tl.constexpr, HALF: tl.constexpr) -> Any:
    """Return the two channels of each pair. Those beyond the rotated ones are paired too, and turn by no angle."""
    left = 2 * pair if INTERLEAVED else pair
    right = left + (1 if INTERLEAVED else TURNED)
    if TURNED < HALF:
        left = tl.where(pair < TURNED, left, pair + TURNED)
        right = tl.where(pair < TURNED, right, pair + HALF)
    return left, right


@triton.jit
def _pairs(head: tl.tensor, left: tl.tensor, right: tl.tensor, inside: tl.tensor) -> Any:
    return tl.load(head + left, inside, 0.0).to(tl.float32), tl.load(head + right, inside, 0.0).to(tl.float32)


@triton.jit
def _gains(weight: tl.tensor, left: tl.tensor, right: tl.tensor, inside: tl.tensor, ZERO_CENTRED: tl.constexpr) -> Any:
    first, second = _pairs(weight, left, right, inside)
    return first + (1.0 if ZERO_CENTRED else 0.0), second + (1.0 if ZERO_CENTRED else 0.0)


@triton.jit
def _scale(first: tl.tensor, second: tl.tensor, epsilon: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + epsilon)[:, None]


@triton.jit
def _angles(cosines: tl.tensor, sines: tl.tensor, token: tl.tensor, pair: tl.tensor, TURNED: tl.constexpr) -> Any:
    place, turned = token * TURNED + pair, pair < TURNED
    return tl.load(cosines + place, turned, 1.0).to(tl.float32), tl.load(sines + place, turned, 0.0).to(tl.float32)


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
    TURNED: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    pair = tl.arange(0, PAIRS)[None, :]
    inside = (head < count) & (pair < HALF)
    left, right = _channels(pair, INTERLEAVED, TURNED, HALF)
    lower, upper = _channels(pair, False, TURNED, HALF)
    first, second = _pairs(heads + token * stride + head * 2 * HALF, left, right, inside)
    if weight is not None:
        scale = _scale(first, second, epsilon, HALF)
        first_gain, second_gain = _gains(weight, left, right, pair < HALF, ZERO_CENTRED)
        first *= scale * first_gain
        second *= scale * second_gain
    cos, sin = _angles(cosines, sines, token, pair, TURNED)
    target = rotated + (token * count + head) * 2 * HALF
    tl.store(target + lower, first * cos - second * sin, inside)
    tl.store(target + upper, second * cos + first * sin, inside)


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
    TURNED: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    pair = tl.arange(0, PAIRS)[None, :]
    inside = (head < count) & (pair < HALF)
    left, right = _channels(pair, INTERLEAVED, TURNED, HALF)
    lower, upper = _channels(pair, False, TURNED, HALF)
    if weight is not None:
        first_gain, second_gain = _gains(weight, left, right, pair < HALF, ZERO_CENTRED)
    d_first_gain = tl.zeros([HEADS, PAIRS], tl.float32)
    d_second_gain = tl.zeros([HEADS, PAIRS], tl.float32)
    for step in range(tl.minimum(TOKENS, tokens - program * TOKENS)):
        token = program * TOKENS + step
        cos, sin = _angles(cosines, sines, token, pair, TURNED)
        d_lower, d_upper = _pairs(d_rotated + (token * count + head) * 2 * HALF, lower, upper, inside)
        d_first = d_lower * cos + d_upper * sin
        d_second = d_upper * cos - d_lower * sin
        place = token * stride + head * 2 * HALF
        if weight is not None:
            first, second = _pairs(heads + place, left, right, inside)
            scale = _scale(first, second, epsilon, HALF)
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
