"""SwiGLU on Megatron-Core's Triton kernels, which are neither autotuned nor specialised on the number of rows."""

from typing import Any

import torch
from megatron.core.fusions.fused_swiglu_triton import swiglu_bwd, swiglu_fwd
from torch import Tensor


def swiglu(gate_and_value: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return what `ops.activations.swiglu` does. It saves only its inputs."""
    return _Swiglu.apply(gate_and_value, weights)


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gate_and_value: Tensor, weights: Tensor | None) -> Tensor:
        context.save_for_backward(gate_and_value, weights)
        return swiglu_fwd(gate_and_value, weights)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Any:
        gate_and_value, weights = context.saved_tensors
        found = swiglu_bwd(grads[0], gate_and_value, weights=weights)
        return (found, None) if weights is None else found
