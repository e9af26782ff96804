"""Small modules that Megatron-Core lacks without Transformer Engine."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLP
from torch import Tensor, nn

from trainer.backends.ops import activations
from trainer.backends.ops.interface import Ops


class TensorParallel:
    """The collectives and the linear layers of a tensor-parallel group.

    Between layers, each rank holds its part of the tokens with sequence parallelism, and otherwise all of them.
    """

    def __init__(self, config: TransformerConfig, group: Any) -> None:
        self.config, self.group = config, group

    def spread(self, own: Tensor) -> Tensor:
        """Return all tokens, for work that each rank does on its own heads or channels. Collective."""
        if self.config.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(own, group=self.group)
        return tensor_parallel.copy_to_tensor_model_parallel_region(own, self.group)

    def collect(self, partial: Tensor) -> Tensor:
        """Sum the ranks' partial results, and return the tokens that this rank holds between layers. Collective."""
        if self.config.sequence_parallel:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(partial, self.group)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(partial, self.group)

    def columns(self, inputs: int, outputs: int, bias: bool = False) -> nn.Module:
        return tensor_parallel.ColumnParallelLinear(inputs, outputs, bias=bias, **self._common())

    def rows(self, inputs: int, outputs: int, bias: bool = False) -> nn.Module:
        return tensor_parallel.RowParallelLinear(inputs, outputs, bias=bias, input_is_parallel=True, **self._common())

    def _common(self) -> dict[str, Any]:
        config = self.config
        return {"config": config, "init_method": config.init_method, "skip_bias_add": False, "tp_group": self.group}


def parameter(config: TransformerConfig, *shape: int, **marks: bool) -> nn.Parameter:
    """Return an uninitialised parameter. `marks` are attributes that tell Megatron where to sum its gradient."""
    made = nn.Parameter(torch.empty(shape, dtype=config.params_dtype))
    for mark, value in marks.items():
        setattr(made, mark, value)
    return made


def replicated(config: TransformerConfig, *shape: int) -> nn.Parameter:
    """Return a parameter that is the same on every tensor-parallel rank, and acts on the tokens between layers."""
    return parameter(config, *shape, sequence_parallel=config.sequence_parallel)


class Replicated(nn.Module):
    """A linear layer that is not sharded. Like Megatron's, it returns the output and a bias of None."""

    def __init__(self, config: TransformerConfig, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = replicated(config, outputs, inputs)

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        return F.linear(hidden, self.weight), None


class Norm(nn.Module):
    """RMSNorm. If it is `per_head`, it sees only this rank's heads, so its gradient is summed over the ranks."""

    def __init__(self, config: TransformerConfig, hidden_size: int, per_head: bool = False, **unused: Any) -> None:
        super().__init__()
        summed = per_head or config.sequence_parallel
        self.weight = parameter(config, hidden_size, sum_gradients_across_tp_domain=summed)
        self.epsilon, self.zero_centred = config.layernorm_epsilon, config.layernorm_zero_centered_gamma
        self.ops: Ops = config.ops

    def forward(self, hidden: Tensor) -> Tensor:
        return self.ops.norm_and_residual(hidden, self.weight, self.epsilon, self.zero_centred)[0]


class PreNorm(Norm):
    """The norm before a layer's attention or MLP. Megatron takes the residual from it too."""

    returns_residual = True

    def forward(self, hidden: Tensor) -> Any:
        return self.ops.norm_and_residual(hidden, self.weight, self.epsilon, self.zero_centred)


class GatedMlp(MLP):
    """A dense MLP that saves 3 times its width per token for the backward pass. Megatron's saves 5 unless fused."""

    def __init__(self, config: TransformerConfig, ffn_hidden_size: int, **options: Any) -> None:
        if ffn_hidden_size != config.ffn_hidden_size:  # Megatron takes the second matrix's size from the config
            config = copy.copy(config)
            config.ffn_hidden_size = ffn_hidden_size
        super().__init__(config, ffn_hidden_size=ffn_hidden_size, **options)

    def forward(self, hidden: Tensor, **options: Any) -> tuple[Tensor, None]:
        if self.config.bias_activation_fusion:
            return super().forward(hidden, **options)
        return self.linear_fc2(self._activate(self.linear_fc1(hidden)[0]))

    def _activate(self, gate_and_value: Tensor) -> Tensor:
        if self.activation_func is F.silu:
            return self.config.ops.swiglu(gate_and_value)
        return activations.gated(gate_and_value, self.activation_func)


class PostNormedMlp(GatedMlp):
    """A dense MLP with a norm on its output."""

    def __init__(self, config: TransformerConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self.post_norm = Norm(config, config.hidden_size)

    def forward(self, hidden: Tensor, **options: Any) -> tuple[Tensor, None]:
        return self.post_norm(super().forward(hidden, **options)[0]), None
