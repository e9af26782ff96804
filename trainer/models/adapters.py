"""LoRA adapters, described like the model's own tensors, so that they are sharded, saved and exported the same way."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from trainer.config import Config, Lora
from trainer.core.errors import UserError
from trainer.core.schema import suggest
from trainer.models.architecture import Architecture
from trainer.models.weights import ParamMapping, Weight

PEFT_EXPERTS = {"linear_fc1": "gate_up_proj", "linear_fc2": "down_proj"}
VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter, which adds `scale * up @ down` to one matrix.

    Each expert has its own pair of factors. As in PEFT, an expert's gate and value share that pair.
    """

    target: str  # transformers' module, or its parameter of stacked experts
    base: ParamMapping
    part: int  # the index of the adapted tensor in `base.parts`; an adapter of experts covers all parts
    down: Weight
    up: Weight

    @property
    def module(self) -> str:
        """Return the name of the Megatron module that it adapts."""
        return self.base.parameter.removesuffix(".weight")

    @property
    def kind(self) -> str:
        """Return the last part of the target's name, such as `q_proj`."""
        return self.target.rpartition(".")[2]

    @property
    def weights(self) -> tuple[Weight, ...]:
        """Return the base model's tensors that it changes."""
        return self.base.parts if self.down.stacked else (self.base.parts[self.part],)

    @property
    def mappings(self) -> list[ParamMapping]:
        """Return the mappings of its two factors to Megatron's parameters."""
        return [
            ParamMapping(f"{self.module}.lora.{kind}.{self.part}", (weight,))
            for kind, weight in (("downs", self.down), ("ups", self.up))
        ]


def describe(model: Architecture, lora: Lora) -> list[Adapter]:
    """Return the adapters that `lora.rank` and `lora.targets` select. Raise UserError for an unknown target."""
    if not model.mappings:  # the tensors of a model without a family are unknown until the job runs
        return []
    every = [
        adapter
        for mapping in model.mappings
        if mapping.group and lora.rank
        for adapter in _of(mapping, model, lora.rank)
    ]
    known = list(dict.fromkeys(name for adapter in every for name in _names(adapter)))
    if lora.rank and not every:
        raise UserError(f"lora.rank={lora.rank}: the model has no linear layer to adapt; remove it")
    for target in lora.targets or ():
        if target not in known:
            remedy = suggest(target, known) or f"choose from {', '.join(known)}"
            raise UserError(f"lora.targets={target}: the model has no such part; {remedy}")
    return [adapter for adapter in every if set(_names(adapter)) & set(lora.targets or known)]


def for_backend(model: Architecture, config: Config) -> list[Adapter]:
    """Return the run's adapters, after checking that the training back end supports them."""
    if config.train.backend == "fsdp" and model.experts and "experts" in (config.lora.targets or ()):
        raise UserError("lora.targets=experts: train.backend=fsdp cannot adapt experts; remove one of the two")
    return describe(model, config.lora)


def notices(model: Architecture, config: Config) -> list[str]:
    """Return a notice if the default targets leave out a model's experts."""
    if config.train.backend == "fsdp" and model.experts and config.lora.rank and not config.lora.targets:
        return ["lora.targets: the routed experts get no adapter, because train.backend=fsdp cannot adapt them"]
    return []


def for_engine(model: Architecture, config: Config, itemsize: int) -> list[Adapter]:
    """Return the adapters that vLLM applies beside the base weights, as the trainer does. The others are merged.

    Experts' adapters are merged, since vLLM would hold all of them in every rank's host memory. So are those of
    matrices that vLLM absorbs into others, and so are all adapters in float32, which vLLM's kernels refuse and in which
    a merge loses nothing.
    """
    if config.rollout.merge_lora or itemsize != 2 or config.lora.rank > VLLM_RANKS[-1] or not model.has_family:
        return []
    return [each for each in describe(model, config.lora) if not each.down.stacked and not each.base.absorbed]


def engine_rank(lora: Lora) -> int:
    """Return the rank to which vLLM pads the adapters."""
    return next(rank for rank in VLLM_RANKS if rank >= lora.rank)


def factors(adapters: Iterable[Adapter]) -> list[Weight]:
    """Return the `down` and `up` tensors of all the adapters."""
    return [weight for adapter in adapters for weight in (adapter.down, adapter.up)]


def _names(adapter: Adapter) -> list[str]:
    group = str(adapter.base.group)
    return [group] if adapter.down.stacked else [group, adapter.kind]


def _of(mapping: ParamMapping, model: Architecture, rank: int) -> Iterator[Adapter]:
    first = mapping.parts[0]
    if first.routed:
        assert model.experts
        count, linear = model.experts.num_experts, mapping.parameter.split(".")[-2]
        target = f"model.layers.{first.layer}.mlp.experts.{PEFT_EXPERTS[linear]}"
        if first.stacked:
            _, inputs, outputs = first.shape
        else:
            outputs, inputs = first.shape[0] * len(mapping.parts) // count, first.shape[1]
        down = Weight(f"{target}.lora_A.weight", (count, rank, inputs), first.layer, stacked=True)
        yield Adapter(
            target, mapping, 0, down, replace(down, name=f"{target}.lora_B.weight", shape=(count, outputs, rank))
        )
        return
    for part, weight in enumerate(mapping.parts):
        target, (outputs, inputs) = weight.name.removesuffix(".weight"), weight.shape
        # The factor that has the base tensor's tensor-parallel axis is sharded like it. The other is replicated.
        down = replace(
            weight, name=f"{target}.lora_A.weight", shape=(rank, inputs), axis=weight.axis or None, sections=()
        )
        up = replace(
            weight, name=f"{target}.lora_B.weight", shape=(outputs, rank), axis=0 if weight.axis == 0 else None
        )
        yield Adapter(target, mapping, part, down, up)
