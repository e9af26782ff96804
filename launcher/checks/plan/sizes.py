"""Counts the parameters of a model that one rank holds."""

import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from operator import attrgetter

from launcher.checks.plan import mixers
from trainer.config import Lora
from trainer.models import Architecture, adapters
from trainer.models.architecture import TOWER, Experts, Layer
from trainer.models.parallel import RolloutLayout, TrainLayout
from trainer.models.weights import Weight

_TRAITS = attrgetter(*(field.name for field in fields(Weight) if field.name not in ("name", "expert")))


@dataclass(frozen=True)
class Held:
    """The numbers of parameters on one rank of a pipeline stage."""

    frozen: int = 0
    dense: int = 0  # trained, and the same on the data- and context-parallel ranks
    routed: int = 0  # trained, in experts

    @property
    def trained(self) -> int:
        return self.dense + self.routed


class Sizes:
    """A model's parameter counts: in total, on a rank of a training `stage`, and on a rank of the `engine`."""

    def __init__(self, model: Architecture, lora: Lora, freeze_router: bool, freeze_vision: bool) -> None:
        def trained(weight: Weight) -> bool:
            router = weight.name.rpartition(".")[0].endswith(("mlp.gate", "mlp.router"))
            frozen = (freeze_router and router) or (freeze_vision and weight.name.startswith(TOWER))
            return not (lora.rank or weight.float32 or frozen)

        self.model = model
        weights = model.weights or _assumed(model)
        factors = [weight for adapter in adapters.describe(model, lora) for weight in (adapter.down, adapter.up)]
        factors = factors if model.has_family else _assumed_factors(model, lora)
        self._base = _kinds(weights)
        self._kinds = {True: _kinds([*filter(trained, weights), *factors])}
        self._kinds[False] = _kinds(weight for weight in weights if not trained(weight))
        self.total = sum(weight.region.size * count for weight, count in self._base.items())
        self.trained = sum(weight.region.size * count for weight, count in self._kinds[True].items())
        self.tensors = len(weights)
        self.largest = max(weight.region.size for weight in self._base)
        self.tables = sum(weight.region.size for weight in self._base if weight.vocabulary)
        self._layers = functools.cache(self._by_layer)
        self.stage, self.engine = functools.cache(self._stage), functools.cache(self._engine)

    def _stage(self, layout: TrainLayout, stage: int) -> Held:
        own = [self._layers(layout.tp, layout.ep)[layer] for layer in layout.layers(stage)]
        if self.model.tied and stage == layout.pp - 1 > 0:  # the head is a copy of the embedding
            kind = "dense" if any(weight.vocabulary for weight in self._kinds[True]) else "frozen"
            own.append(Counter({kind: self.tables // layout.tp}))
        return Held(**sum(own, Counter()))

    def _engine(self, layout: RolloutLayout) -> int:
        return sum(
            weight.region.size * count // layout.tp if weight.routed else weight.tensor_share_size(layout.tp) * count
            for weight, count in self._base.items()
        )

    def _by_layer(self, tp: int, ep: int) -> list[Counter[str]]:
        layers = [Counter[str]() for _ in range(self.model.num_layers)]
        for trained, kinds in self._kinds.items():
            for weight, count in kinds.items():
                share = weight.region.size * count // ep if weight.routed else weight.tensor_share_size(tp) * count
                layers[weight.layer]["frozen" if not trained else "routed" if weight.routed else "dense"] += share
        return layers


def _kinds(weights: Iterable[Weight]) -> Counter[Weight]:
    """Count the weights that differ only in their name or their expert, so that each kind is measured once."""
    kinds: dict[tuple[object, ...], list[Weight]] = {}
    for weight in weights:  # `replace` is too slow for the tens of thousands of a large model
        kinds.setdefault((_TRAITS(weight), weight.expert is None), []).append(weight)
    return Counter({replace(alike[0], name="", expert=alike[0].expert and 0): len(alike) for alike in kinds.values()})


def _mixer_rows(model: Architecture, layer: Layer) -> int:
    return mixers.of(layer.mixer).parameters(model.hidden) // model.hidden


def _assumed(model: Architecture) -> list[Weight]:
    """Return stand-in weights for a model without a family. Only its sizes are known, so assume it is like Llama."""

    def rows(layer: Layer) -> int:
        mlp = layer.mlp
        width = mlp.ffn_hidden_size * (mlp.num_experts if isinstance(mlp, Experts) else 1)
        return _mixer_rows(model, layer) + 3 * width

    table = Weight("", (model.vocabulary, model.hidden), 0, axis=0, vocabulary=True)
    return [table, replace(table, layer=model.num_layers - 1)] + [
        Weight("", (rows(layer), model.hidden), index, axis=0) for index, layer in enumerate(model.layers)
    ]


def _assumed_factors(model: Architecture, lora: Lora) -> list[Weight]:
    """Return stand-in LoRA factors for a model without a family, as if every linear layer of a Llama had an adapter."""

    def channels(layer: Layer) -> int:
        mlp = layer.mlp
        of_mlp = 0 if isinstance(mlp, Experts) else 3 * (model.hidden + mlp.ffn_hidden_size)
        return 4 * model.hidden + _mixer_rows(model, layer) + of_mlp

    return [Weight("", (channels(layer), lora.rank), index) for index, layer in enumerate(model.layers) if lora.rank]
