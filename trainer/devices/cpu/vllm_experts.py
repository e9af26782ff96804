"""vLLM's MoE experts in plain torch. As with Triton's on a GPU, the weights keep the layout that was loaded."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainer.models.families.gpt_oss import CLAMP, GATE_SLOPE


def _silu(both: Tensor) -> Tensor:
    gate, value = both.chunk(2, -1)
    return functional.silu(gate) * value


def _clamped(both: Tensor) -> Tensor:
    gate, value = both[:, 0::2].clamp(max=CLAMP), both[:, 1::2].clamp(-CLAMP, CLAMP)
    return gate * torch.sigmoid(GATE_SLOPE * gate) * (value + 1)


ACTIVATIONS = {"silu": _silu, "swigluoai": _clamped}


def apply(
    experts: Any,
    output: Tensor,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: Any,
    expert_map: Tensor | None,
    **unused: Any,
) -> None:
    """Write the weighted sum of this rank's experts to `output`. vLLM then sums the outputs over the ranks.

    `expert_map` gives each expert's index on this rank, or -1 if another rank holds it.
    """
    if unused["apply_router_weight_on_input"]:  # vLLM has already applied them
        topk_weights = torch.ones_like(topk_weights)
    local_ids = topk_ids if expert_map is None else expert_map[topk_ids]
    total = torch.zeros_like(output, dtype=torch.float32)
    for expert in local_ids[local_ids >= 0].unique().tolist():
        tokens, choices = (local_ids == expert).nonzero(as_tuple=True)
        first, second = (None if bias is None else bias[expert] for bias in (experts.w1_bias, experts.w2_bias))
        inner = ACTIVATIONS[activation.value](functional.linear(hidden_states[tokens], w1[expert], first).float())
        result = functional.linear(inner.to(w2.dtype), w2[expert], second)
        total.index_add_(0, tokens, result.float() * topk_weights[tokens, choices, None])
    output.copy_(total)
