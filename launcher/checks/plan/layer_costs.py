"""Counts the work that one token causes in each kind of layer. Both halves of the time estimate use these counts."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Self

from launcher.checks.plan import mixers
from launcher.checks.plan.mixers import Mixer
from trainer.models import Architecture
from trainer.models.architecture import Experts, Layer

IMBALANCE = 0.05


def imbalance(ranks: int) -> float:
    """Return the busiest rank's work relative to the mean, where ranks split experts or a micro-batch's attention."""
    return 1 + IMBALANCE * math.log2(ranks)


@dataclass(frozen=True, eq=False)
class LayerCost:
    """The sizes of one kind of layer, in numbers and not in bytes."""

    mixer: Mixer
    dense: int  # the parameters that every token is multiplied with
    routed: int  # the parameters of all routed experts
    experts: int
    top_k: int
    shared_experts: bool
    traffic: int  # what norms, RoPE, activations and the experts' permutation read and write for one token

    @classmethod
    def of(cls, layer: Layer, hidden: int) -> Self:
        mixer, mlp = mixers.of(layer.mixer), layer.mlp
        experts, top_k, expert, width = (
            (mlp.num_experts, mlp.top_k, mlp.ffn_hidden_size, mlp.shared_ffn_hidden_size)
            if isinstance(mlp, Experts)
            else (0, 0, 0, mlp.ffn_hidden_size)
        )
        gate = isinstance(mlp, Experts) and mlp.shared_gate
        return cls(
            mixer,
            dense=mixer.parameters(hidden) + hidden * (3 * width + experts + gate),
            routed=3 * hidden * expert * experts,
            experts=experts,
            top_k=top_k,
            shared_experts=bool(experts and width),
            traffic=(14 + 2 * gate) * hidden + mixer.traffic + 3 * width + top_k * (6 * hidden + 3 * expert),
        )

    @property
    def active(self) -> float:
        """The parameters of the routed experts that one token is multiplied with."""
        return self.routed * self.top_k / self.experts if self.experts else 0

    @property
    def operators(self) -> int:
        """The kernels of a forward pass."""
        return self.mixer.operators + (14 if self.experts else 6)


class ModelCosts:
    """The costs of each layer of a model. Layers of one kind share an object."""

    def __init__(self, model: Architecture) -> None:
        kinds = {layer: LayerCost.of(layer, model.hidden) for layer in set(model.layers)}
        self.model, self.layers = model, [kinds[layer] for layer in model.layers]
        self.kinds = Counter(self.layers)
        self.head = model.vocabulary * model.hidden
