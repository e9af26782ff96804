"""Counts the work that one token causes in each kind of layer. Both halves of the time estimate use these counts."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Self

from trainer.models import Architecture
from trainer.models.architecture import Attention, Experts, Layer

IMBALANCE = 0.05


def imbalance(ranks: int) -> float:
    """Return the busiest rank's work relative to the mean, where ranks split experts or a micro-batch's attention."""
    return 1 + IMBALANCE * math.log2(ranks)


@dataclass(frozen=True, eq=False)
class LayerCost:
    """The sizes of one kind of layer, in numbers and not in bytes."""

    attention: Attention
    dense: int  # the parameters that every token is multiplied with
    routed: int  # the parameters of all routed experts
    experts: int
    top_k: int
    shared_experts: bool
    pair_flops: int  # for a query and a key, over all heads
    key_value: int  # of one token, as the trainer's attention gets them
    traffic: int  # what norms, RoPE, activations and the experts' permutation read and write for one token

    @classmethod
    def of(cls, layer: Layer, hidden: int) -> Self:
        attention, mlp = layer.mixer, layer.mlp
        heads, size, latent = attention.heads, attention.head_size, attention.latent
        value = latent.value_size if latent else size
        if latent:
            rank, rope = latent.query_rank, attention.rope.size
            query = rank * (hidden + heads * size) if rank else hidden * heads * size
            keys = hidden * (latent.key_rank + rope) + latent.key_rank * heads * (size - rope + value)
        else:
            query, keys = hidden * heads * size, 2 * hidden * attention.kv_heads * size
        experts, top_k, expert, width = (
            (mlp.num_experts, mlp.top_k, mlp.ffn_hidden_size, mlp.shared_ffn_hidden_size)
            if isinstance(mlp, Experts)
            else (0, 0, 0, mlp.ffn_hidden_size)
        )
        return cls(
            attention,
            dense=query + keys + hidden * (heads * value + 3 * width + experts),
            routed=3 * hidden * expert * experts,
            experts=experts,
            top_k=top_k,
            shared_experts=bool(experts and width),
            pair_flops=2 * heads * (size + value),
            key_value=attention.kv_heads * (size + value),
            traffic=14 * hidden + 3 * width + top_k * (6 * hidden + 3 * expert),
        )

    @property
    def active(self) -> float:
        """The parameters of the routed experts that one token is multiplied with."""
        return self.routed * self.top_k / self.experts if self.experts else 0

    @property
    def operators(self) -> int:
        """The kernels of a forward pass."""
        return 20 if self.experts else 12

    def keys(self, context: float) -> float:
        """Return how many of the tokens before it a query attends to."""
        return min(context, self.attention.window or context)


class ModelCosts:
    """The costs of each layer of a model. Layers of one kind share an object."""

    def __init__(self, model: Architecture) -> None:
        kinds = {layer: LayerCost.of(layer, model.hidden) for layer in set(model.layers)}
        self.model, self.layers = model, [kinds[layer] for layer in model.layers]
        self.kinds = Counter(self.layers)
        self.head = model.vocabulary * model.hidden
