"""Lets Megatron's linear layers add their weight gradients to the float32 buffer inside the matrix product."""

import types

from megatron.core.tensor_parallel import layers
from torch import Tensor, nn

from trainer.backends.ops.interface import Ops


def fuse(model: nn.Module, ops: Ops) -> None:
    """Make the model's tensor-parallel linear layers use `ops.add_product`, if that is a fused kernel.

    Megatron has this path for an extension of Apex, of which it calls one function.
    """
    if "accumulation" not in ops.fused:
        return

    def accumulate(inputs: Tensor, d_outputs: Tensor, main_grad: Tensor) -> None:
        ops.add_product(main_grad, d_outputs.T, inputs)

    layers.fused_weight_gradient_mlp_cuda = types.SimpleNamespace(wgrad_gemm_accum_fp32=accumulate)
    for module in model.modules():
        if isinstance(module, layers.ColumnParallelLinear | layers.RowParallelLinear):
            module.gradient_accumulation_fusion = True
