"""The router and the experts inside Megatron's MoE layer. The layer itself moves the tokens between them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor, nn

from trainer.backends.megatron.layers import Replicated, parameter, replicated
from trainer.backends.ops import activations
from trainer.backends.ops.grouped_mm import grouped, with_bias
from trainer.backends.ops.interface import Ops
from trainer.models.architecture import Experts

PRECISIONS = {"fp32": torch.float32, "fp64": torch.float64}


class Router(nn.Module):
    """A top-k router. It drops no token and has no load-balancing loss, because it must route as vLLM did."""

    def __init__(self, shape: Experts, config: TransformerConfig, **unused: Any) -> None:
        super().__init__()
        self.shape, self.precision = shape, PRECISIONS[config.moe_router_dtype or "fp32"]
        self.weight = replicated(config, shape.num_experts, config.hidden_size)
        if shape.float32_router:
            self.weight.data = self.weight.data.float()
        self.bias = replicated(config, shape.num_experts) if shape.router_bias else None
        if shape.scoring == "sigmoid":
            self.choice_bias = nn.Parameter(torch.empty(shape.num_experts, dtype=torch.float32), requires_grad=False)

    def set_layer_number(self, number: int) -> None:
        self.layer = number - 1  # Megatron counts from 1, over all pipeline stages

    def forward(self, hidden: Tensor, *ignored: Any, packed_seq_params: Any, **unused: Any) -> tuple[Tensor, Tensor]:
        """Return each expert's weight, and whether it is selected. Both are [tokens, experts].

        Routing replay fixes only the selection. The weights are the current scores, so the router still learns.
        """
        shape = self.shape
        logits = F.linear(hidden.flatten(0, -2).to(self.precision), self.weight.to(self.precision))
        if self.bias is not None:
            logits = logits + self.bias
        if shape.scoring == "sigmoid":
            scores = logits.sigmoid()
            biased = (scores.detach() + self.choice_bias).unflatten(1, (shape.groups, -1))
            of_groups = biased.topk(2).values.sum(-1)
            groups = _mask(of_groups, of_groups.topk(shape.top_k_groups).indices)
            ranking = biased.where(groups[..., None], -torch.inf).flatten(1)
        else:
            scores, ranking = logits.softmax(-1), logits.detach()
        experts, routing = ranking.topk(shape.top_k).indices, packed_seq_params.routing
        chosen = _mask(scores, routing.decide(self.layer, experts) if routing else experts)
        weights = scores * chosen
        if shape.normalised:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return (weights * shape.scale).float(), chosen


def _mask(like: Tensor, indices: Tensor) -> Tensor:
    """Return a mask that is true at each row's `indices`."""
    return torch.zeros_like(like, dtype=torch.bool).scatter_(1, indices, True)


class GroupedLinear(nn.Module):
    """One linear layer for each of this rank's experts, stacked in the checkpoint's orientation."""

    def __init__(self, config: TransformerConfig, shape: Experts, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.transposed = shape.transposed
        sizes = (inputs, outputs) if self.transposed else (outputs, inputs)
        self.weight = parameter(config, count, *sizes, allreduce=False)
        self.bias = parameter(config, count, outputs, allreduce=False) if shape.expert_bias else None

    def forward(self, rows: Tensor, ends: Tensor, *, empty: Sequence[int] | None = None) -> tuple[Tensor, None]:
        output = grouped(rows, self.weight if self.transposed else self.weight.mT, ends, empty)
        return output if self.bias is None else with_bias(output, self.bias, ends), None


class GroupedExperts(nn.Module):
    """The `count` routed experts that this rank holds."""

    def __init__(self, shape: Experts, count: int, config: TransformerConfig, **unused: Any) -> None:
        super().__init__()
        self.shape = shape
        self.ops: Ops = config.ops
        self.linear_fc1 = GroupedLinear(config, shape, count, config.hidden_size, 2 * shape.ffn_hidden_size)
        self.linear_fc2 = GroupedLinear(config, shape, count, shape.ffn_hidden_size, config.hidden_size)

    def forward(self, rows: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """Return each row's expert output, multiplied by its router weight in `weights`.

        `rows` are sorted by expert. `counts` is the number of rows per expert, and is on the host.
        """
        ends = counts.cumsum(0, dtype=torch.int32).to(rows.device, non_blocking=True)
        empty = [expert for expert, count in enumerate(counts.tolist()) if not count]
        both, _ = self.linear_fc1(rows, ends, empty=empty)
        if not self.shape.expert_bias:  # the router's weights can then scale the activation, which is narrower
            return self.linear_fc2(self._activate(both, weights), ends, empty=empty)
        output, _ = self.linear_fc2(self._activate(both), ends, empty=empty)
        return activations.weighted(output, weights), None

    def _activate(self, gate_and_value: Tensor, weights: Tensor | None = None) -> Tensor:
        if self.shape.activation is None:
            return self.ops.swiglu(gate_and_value, weights)
        return activations.weighted(activations.clamped_swiglu(gate_and_value, self.shape.activation), weights)


class GatedSharedExperts(SharedExpertMLP):
    """Shared experts with a gate. Megatron's own gate is a bare parameter, to which no LoRA adapter can be added."""

    def __init__(self, config: TransformerConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self.gate = Replicated(config, config.hidden_size, 1)

    def forward(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden) * self.gate(hidden)[0].sigmoid()
