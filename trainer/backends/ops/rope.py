"""Rotary position embeddings."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.backends.ops.norm import rms_norm
from trainer.models.architecture import Rope


def frequencies(rope: Rope) -> Tensor:
    """Return the angle per position of each pair of channels, as [size / 2] radians in float32.

    With RoPE scaling, low frequencies are divided by `factor`. The llama3 and yarn kinds leave high ones unchanged.
    """
    options, pairs = rope.options, torch.arange(rope.size // 2, dtype=torch.float64)
    base = rope.theta ** -(2 * pairs / rope.size)
    kept = torch.zeros_like(base)
    if rope.kind == "llama3":
        turns = options["original_max_position_embeddings"] * base / (2 * math.pi)
        kept = (turns - options["low_freq_factor"]) / (options["high_freq_factor"] - options["low_freq_factor"])
    elif rope.kind == "yarn":
        fast, slow = (_pair_that_turns(rope, options.get(key) or n) for key, n in (("beta_fast", 32), ("beta_slow", 1)))
        if options.get("truncate", True):
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, rope.size - 1)
        kept = 1 - (pairs - fast) / (slow - fast or 1e-3)
    kept = kept.clamp(0, 1)
    return (base * (kept + (1 - kept) / options.get("factor", 1))).float()


def _pair_that_turns(rope: Rope, turns: float) -> float:
    """Return the index of the channel pair that makes this many turns over the model's original context length."""
    positions = rope.options["original_max_position_embeddings"]
    return rope.size / 2 * math.log(positions / (2 * math.pi * turns), rope.theta)


class Rotation:
    """The cosines and sines for some positions, which are [tokens], or [tokens, axes] for M-RoPE."""

    def __init__(self, rope: Rope, frequencies: Tensor, positions: Tensor, dtype: torch.dtype) -> None:
        if positions.ndim == 1:
            angles = positions[:, None, None] * frequencies
        elif rope.alternating:
            angles = positions[:, :1, None] * frequencies
            for axis in (1, 2):  # time keeps the pairs that rows and columns leave
                pairs = slice(axis, 3 * rope.sections[axis], 3)
                angles[..., pairs] = positions[:, axis, None, None] * frequencies[pairs]
        else:
            by_axis = zip(positions.unbind(1), frequencies.split(list(rope.sections)), strict=True)
            angles = torch.cat([axis[:, None, None] * section for axis, section in by_axis], -1)
        self.cos, self.sin = ((rope.magnitude * part).to(dtype) for part in (angles.cos(), angles.sin()))
        self.interleaved = rope.interleaved

    def __call__(self, heads: Tensor) -> Tensor:
        """Rotate the first `Rope.size` channels of [tokens, heads, size].

        Interleaved channels come out reordered, equally for queries and keys.
        """
        size = 2 * self.cos.shape[-1]
        turned, *rest = heads.split([size, heads.shape[-1] - size], -1) if heads.shape[-1] > size else [heads]
        first, second = (turned[..., 0::2], turned[..., 1::2]) if self.interleaved else turned.chunk(2, -1)
        return torch.cat([first * self.cos - second * self.sin, second * self.cos + first * self.sin, *rest], -1)


class HeadNorms(NamedTuple):
    """The RMSNorms of each query head and each key head."""

    query_weight: Tensor
    key_weight: Tensor
    epsilon: float
    zero_centred: bool


def rotated_heads(
    heads: Tensor, counts: Sequence[int], rotation: Rotation, norms: HeadNorms | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Split [tokens, heads, size] into `counts` queries, keys and values, and normalise and rotate the first two."""
    query, key, value = heads.split(list(counts), 1)
    if norms:
        query = rms_norm(query, norms.query_weight, norms.epsilon, norms.zero_centred)
        key = rms_norm(key, norms.key_weight, norms.epsilon, norms.zero_centred)
    return rotation(query), rotation(key), value
