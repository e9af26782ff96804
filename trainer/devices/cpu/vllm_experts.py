"""vLLM's experts in plain torch. As with Triton's on a GPU, the weights stay as the loaders wrote them."""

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
    """`expert_map` gives each expert's place on this rank, or -1. vLLM adds the ranks' outputs up."""
    if unused["apply_router_weight_on_input"]:  # vLLM has done so
        topk_weights = torch.ones_like(topk_weights)
    places = topk_ids if expert_map is None else expert_map[topk_ids]
    total = torch.zeros_like(output, dtype=torch.float32)
    for place in places[places >= 0].unique().tolist():
        tokens, choices = (places == place).nonzero(as_tuple=True)
        first, second = (None if bias is None else bias[place] for bias in (experts.w1_bias, experts.w2_bias))
        inner = ACTIVATIONS[activation.value](functional.linear(hidden_states[tokens], w1[place], first).float())
        result = functional.linear(inner.to(w2.dtype), w2[place], second)
        total.index_add_(0, tokens, result.float() * topk_weights[tokens, choices, None])
    output.copy_(total)
