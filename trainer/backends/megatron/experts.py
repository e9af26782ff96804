"""The router and the experts of Megatron's MoE layer, which moves the tokens between them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from trainer.backends.megatron.layers import gated, parameter, replicated
from trainer.backends.ops.grouped_mm import grouped, with_bias
from trainer.models.architecture import Experts
from trainer.models.families.gpt_oss import GATE_SLOPE

PRECISIONS = {"fp32": torch.float32, "fp64": torch.float64}


class Router(nn.Module):
    """No token is dropped, and there is no balancing loss: the model must route as it did in vLLM."""

    def __init__(self, shape: Experts, config: TransformerConfig, **unused: Any) -> None:
        super().__init__()
        self.shape, self.precision = shape, PRECISIONS[config.moe_router_dtype or "fp32"]
        self.weight = replicated(config, shape.count, config.hidden_size)
        self.bias = replicated(config, shape.count) if shape.clamp else None
        if shape.scoring == "sigmoid":
            self.choice_bias = nn.Parameter(torch.empty(shape.count, dtype=torch.float32), requires_grad=False)

    def set_layer_number(self, number: int) -> None:
        pass

    def forward(self, hidden: Tensor, *ignored: Any, **unused: Any) -> tuple[Tensor, Tensor]:
        """Each expert's weight, and whether it is chosen: both [tokens, experts]."""
        shape = self.shape
        logits = F.linear(hidden.flatten(0, -2).to(self.precision), self.weight.to(self.precision))
        if self.bias is not None:
            logits = logits + self.bias
        if shape.scoring == "sigmoid":
            scores = logits.sigmoid()
            merit = (scores.detach() + self.choice_bias).unflatten(1, (shape.groups, -1))
            groups = _best(merit.topk(2).values.sum(-1), shape.chosen_groups)
            chosen = _best(merit.where(groups[..., None], -torch.inf).flatten(1), shape.chosen)
        else:
            scores, chosen = logits.softmax(-1), _best(logits.detach(), shape.chosen)
        weights = scores * chosen
        if shape.normalised:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return (weights * shape.scale).float(), chosen


def _best(values: Tensor, count: int) -> Tensor:
    return torch.zeros_like(values, dtype=torch.bool).scatter_(1, values.topk(count).indices, True)


class GroupedLinear(nn.Module):
    """One linear layer for each of this rank's experts, stacked as the checkpoint has them."""

    def __init__(self, config: TransformerConfig, shape: Experts, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.inputs_first = shape.clamp is not None
        sizes = (inputs, outputs) if self.inputs_first else (outputs, inputs)
        self.weight = parameter(config, count, *sizes, allreduce=False)
        self.bias = parameter(config, count, outputs, allreduce=False) if shape.clamp else None

    def forward(self, rows: Tensor, ends: Tensor, *, empty: Sequence[int] | None = None) -> tuple[Tensor, None]:
        output = grouped(rows, self.weight if self.inputs_first else self.weight.mT, ends, empty)
        return output if self.bias is None else with_bias(output, self.bias, ends), None


class GroupedExperts(nn.Module):
    def __init__(self, shape: Experts, count: int, config: TransformerConfig, **unused: Any) -> None:
        super().__init__()
        self.clamp = shape.clamp
        self.linear_fc1 = GroupedLinear(config, shape, count, config.hidden_size, 2 * shape.width)
        self.linear_fc2 = GroupedLinear(config, shape, count, shape.width, config.hidden_size)

    def forward(self, rows: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """`rows` are sorted by expert and `weights` are the router's. Each expert's `counts` are on the host."""
        ends = counts.cumsum(0, dtype=torch.int32).to(rows.device, non_blocking=True)
        empty = [expert for expert, count in enumerate(counts.tolist()) if not count]
        both, _ = self.linear_fc1(rows, ends, empty=empty)
        if self.clamp is None:
            return self.linear_fc2((gated(both, F.silu) * weights[:, None]).type_as(rows), ends, empty=empty)
        gate, value = both[:, 0::2].clamp(max=self.clamp), both[:, 1::2].clamp(-self.clamp, self.clamp)
        output, _ = self.linear_fc2(gate * torch.sigmoid(GATE_SLOPE * gate) * (value + 1), ends, empty=empty)
        return (output * weights[:, None]).type_as(rows), None
