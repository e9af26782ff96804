"""The forward pass of transformers' stacked experts, with the sums and the grouped products of the Megatron back end.

In transformers' own, the gradients of a token's copies and of an expert's bias are summed in bfloat16, and an expert
without tokens gets whatever `grouped_mm` leaves in its gradient.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from trainer.backends.ops.grouped_mm import grouped, with_bias
from trainer.backends.ops.interface import Ops

NAME = "slurm_rl_grouped"


def install(model: Any) -> None:
    """Make the model use this forward pass. A model whose experts do not use transformers' interface is unchanged."""
    ALL_EXPERTS_FUNCTIONS.register(NAME, _forward)
    model.set_experts_implementation(NAME)


def _forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Return the weighted sum of each token's experts. The choices and their weights are [tokens, top_k]."""
    ops: Ops = experts.slurm_rl_ops
    owners, order = top_k_index.flatten().sort(stable=True)
    ends = torch.searchsorted(owners, torch.arange(experts.num_experts, device=owners.device), right=True).int()
    row_tokens = order // top_k_index.shape[1]

    def linear(rows: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        output = grouped(rows.type_as(weight), weight if experts.is_transposed else weight.mT, ends)
        return with_bias(output, getattr(experts, f"{name}_bias"), ends) if experts.has_bias else output

    rows = ops.gather_rows(hidden_states, row_tokens)
    if experts.has_gate:
        rows = linear(experts._apply_gate(linear(rows, "gate_up_proj")), "down_proj")
    else:
        rows = linear(experts.act_fn(linear(rows, "up_proj")), "down_proj")
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts.post_expert_norm(rows)
    weighted = rows * ops.gather_rows(top_k_weights.reshape(-1, 1), order)
    return ops.sum_rows(weighted, row_tokens, len(hidden_states)).type_as(hidden_states)
