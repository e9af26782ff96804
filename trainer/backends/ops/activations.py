"""Gated activations. Each takes the gate and the value in one tensor of [..., 2 * size], and returns [..., size]."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from trainer.models.architecture import ClampedSwiglu


def gated(gate_and_value: Tensor, activation: Callable[[Tensor], Tensor] = F.silu) -> Tensor:
    """Return `activation(gate) * value`, where the gate is the first half. With SiLU this is SwiGLU.

    Like a fused kernel, it saves only its input, and computes the rest again in the backward pass.
    """

    def product(both: Tensor) -> Tensor:
        gate, value = both.chunk(2, -1)
        return activation(gate) * value

    return checkpoint(product, gate_and_value, use_reentrant=False, preserve_rng_state=False)


def swiglu(gate_and_value: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return SwiGLU, with each row multiplied by its entry of `weights` if there are any."""
    return weighted(gated(gate_and_value), weights)


def weighted(rows: Tensor, weights: Tensor | None) -> Tensor:
    """Multiply each row by its weight in float32, and round the result."""
    return rows if weights is None else (rows * weights[:, None]).type_as(rows)


def clamped_swiglu(gate_and_value: Tensor, traits: ClampedSwiglu) -> Tensor:
    """Return `gate * sigmoid(slope * gate) * (value + 1)`, with the gate and the value clamped first."""
    if traits.interleaved:
        gate, value = gate_and_value[..., 0::2], gate_and_value[..., 1::2]
    else:
        gate, value = gate_and_value.chunk(2, -1)
    gate, value = gate.clamp(max=traits.limit), value.clamp(-traits.limit, traits.limit)
    return gate * torch.sigmoid(traits.slope * gate) * (value + 1)
