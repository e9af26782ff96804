"""RMSNorm."""

import torch.nn.functional as F
from torch import Tensor


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float, zero_centred: bool = False) -> Tensor:
    """Normalise the last axis of `hidden` and multiply it by `weight`, or by `1 + weight` if `zero_centred`."""
    if zero_centred:  # in float32, because 1 + weight would lose most of the weight's bits in bfloat16
        return F.rms_norm(hidden.float(), weight.shape, weight.float() + 1, epsilon).type_as(hidden)
    return F.rms_norm(hidden, weight.shape, weight, epsilon)


def norm_and_residual(hidden: Tensor, weight: Tensor, epsilon: float, zero_centred: bool) -> tuple[Tensor, Tensor]:
    """Return `rms_norm`, and `hidden` for the residual connection. A fused kernel can then add their gradients."""
    return rms_norm(hidden, weight, epsilon, zero_centred), hidden
