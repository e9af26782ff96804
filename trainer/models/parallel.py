"""The parallel layouts of training and of rollout: which rank holds which part of a model."""

import bisect
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

from trainer.config import Config, Train
from trainer.core.errors import UserError
from trainer.models import Architecture
from trainer.models.architecture import Experts
from trainer.models.slices import TensorSlice
from trainer.models.weights import Weight

VLLM_VOCABULARY_PADDING = 64


@dataclass(frozen=True)
class TrainLayout:
    """How the trainer's ranks share a model.

    Ranks are ordered as in Megatron, fastest first: tensor, context, data, pipeline. For experts the order is expert,
    data, pipeline. A single expert is never sharded, so tensor-parallel ranks hold either different experts or copies
    of the same ones.
    """

    ranks: int
    tp: int
    cp: int
    ep: int
    stages: tuple[int, ...]  # the number of layers in each pipeline stage
    experts: int

    @classmethod
    def of(cls, config: Config, model: Architecture, ranks: int, teacher: Architecture | None = None) -> Self:
        """Return the run's training layout on a job of `ranks`. Raise UserError if it does not suit the model."""
        train = config.train
        if not model.experts:
            shared = set() if teacher and teacher.experts else {"ep", "dispatcher"}
            given = train.model_dump(include={"freeze_router", "routing_replay", *shared}, exclude_defaults=True)
            given |= {f"megatron.{key}": value for key, value in train.megatron.items() if shared and "moe_" in key}
            for key, value in given.items():
                raise UserError(f"train.{key}={value}: the model has no experts; remove it")
        return cls._checked(train, model, config.training_ranks(ranks))

    @classmethod
    def of_teacher(cls, config: Config, teacher: Architecture, ranks: int) -> Self:
        """Return the teacher's layout. It has the student's parallel sizes, but its own split into stages."""
        train = config.train.model_copy(update={"first_stage_layers": None, "last_stage_layers": None})
        try:
            return cls._checked(train, teacher, ranks)
        except UserError as error:
            raise UserError(f"teacher.path={config.teacher.path}: runs in the training layout, but {error}") from None

    @classmethod
    def _checked(cls, train: Train, model: Architecture, ranks: int) -> Self:
        if train.backend == "fsdp" and train.tp > 1 and not model.fsdp_tp:
            raise UserError(
                f"train.tp={train.tp}: train.backend=fsdp has no tensor parallelism for {model.name}; "
                "remove one of the two settings"
            )
        _divides(ranks, "ranks", **{"train.tp": train.tp, "train.cp": train.cp, "train.pp": train.pp})
        for attention in model.distinct_attention:
            _divides(attention.kv_heads, "key-value heads", **{"train.tp": train.tp})
        _widths_divide(model, "train.tp", train.tp)
        if model.recurrent and train.cp > 1:
            raise UserError(
                f"train.cp={train.cp}: context parallelism cannot split the model's recurrent layers, in which each "
                "token needs the state that the one before it leaves; remove it, and save memory with "
                "train.recompute=true"
            )
        stages = _stages(train, model.num_layers)
        if model.tower and stages[0] < (fed := len(model.tower.deepstack)):
            raise UserError(
                f"train.pp={train.pp}: leaves {stages[0]} layer(s) on the first stage, but the vision tower there adds "
                f"its features to the first {fed}; lower train.pp, or set train.first_stage_layers to at least {fed}"
            )
        if not model.experts:
            return cls(ranks, train.tp, train.cp, 1, stages, 0)
        _divides(ranks, "ranks", **{"train.ep": train.ep, "train.pp": train.pp})
        _divides(model.experts.num_experts, "experts", **{"train.ep": train.ep})
        if train.tp > 1 and train.sequence_parallel is False:
            raise UserError("train.sequence_parallel=false: experts need it when train.tp is above 1; remove it")
        return cls(ranks, train.tp, train.cp, train.ep, stages, model.experts.num_experts)

    @property
    def pp(self) -> int:
        return len(self.stages)

    @property
    def stage_ranks(self) -> int:
        return self.ranks // self.pp

    @property
    def replicas(self) -> int:
        """Return the data-parallel size."""
        return self.stage_ranks // (self.tp * self.cp)

    def stage(self, rank: int) -> int:
        return rank // self.stage_ranks

    def replica(self, rank: int) -> int:
        return rank % self.stage_ranks // (self.tp * self.cp)

    def reports(self, rank: int) -> bool:
        """Return whether this is the one rank that reports its replica's results."""
        return self.stage(rank) == self.pp - 1 and rank % (self.tp * self.cp) == 0

    def layers(self, stage: int) -> range:
        """Return the indices of the layers in a pipeline stage."""
        return range(sum(self.stages[:stage]), sum(self.stages[: stage + 1]))

    def location(self, weight: Weight) -> tuple[int, int | None]:
        """Return the weight's pipeline stage and, if it belongs to a single expert, its expert-parallel rank."""
        stage = bisect.bisect_right(list(accumulate(self.stages)), weight.layer)
        return stage, None if weight.expert is None else weight.expert // (self.experts // self.ep)

    def shares(self, weight: Weight, rank: int) -> list[TensorSlice]:
        """Return the slices of the weight that a rank of the weight's stage holds."""
        if weight.routed:
            return weight.expert_shares(rank % self.ep, self.experts // self.ep)
        return weight.tensor_shares(rank % self.tp, self.tp)

    def sources(self, weight: Weight, rank: int) -> list[tuple[int, TensorSlice]]:
        """Return the ranks nearest to `rank` that together hold one full copy of the weight, with their slices."""
        stage, owner = self.location(weight)
        twin = stage * self.stage_ranks + rank % self.stage_ranks
        size = self.ep if weight.routed else 1 if weight.axis is None else self.tp
        first = twin - twin % size
        holders = range(first, first + size) if owner is None else [first + owner]
        return [(holder, region) for holder in holders for region in self.shares(weight, holder)]

    def __str__(self) -> str:
        sizes = {"DP": self.replicas, "TP": self.tp, "CP": self.cp, "EP": self.ep, "PP": self.pp}
        text = ", ".join(f"{name} {size}" for name, size in sizes.items() if size > 1 or name == "DP")
        return text + (f" with {' + '.join(map(str, self.stages))} layers" if self.pp > 1 else "")


@dataclass(frozen=True)
class RolloutLayout:
    """How vLLM's ranks share a model. Each replica runs on `tp` adjacent ranks.

    With `ep` of 1, each expert is sharded over those ranks like any other matrix. Otherwise each rank holds complete
    experts.
    """

    ranks: int
    tp: int
    ep: int
    experts: int

    @classmethod
    def of(cls, config: Config, model: Architecture, ranks: int) -> Self:
        """Return the run's rollout layout on a job of `ranks`. Raise UserError if it does not suit the model."""
        tp, ep = config.rollout.tp, config.rollout.ep
        size, ranks = {"rollout.tp": tp}, config.generators or ranks
        _divides(ranks, "ranks", **size)
        for attention in model.distinct_attention:
            _divides(attention.heads, "attention heads", **size)
            # vLLM can replicate a key-value head on several ranks, but not in attention with sinks.
            if tp % attention.kv_heads or attention.sinks:
                _divides(attention.kv_heads, "key-value heads", **size)
        _divides(-(-model.vocabulary // VLLM_VOCABULARY_PADDING) * VLLM_VOCABULARY_PADDING, "padded tokens", **size)
        _widths_divide(model, "rollout.tp", tp)
        given = config.rollout.vllm
        if model.recurrent and given.get("disable_chunked_mm_input") and given.get("enable_prefix_caching", True):
            raise UserError(
                "rollout.vllm.disable_chunked_mm_input=true: vLLM must be free to cut a prompt wherever it caches the "
                "model's recurrent state; remove it, or set rollout.vllm.enable_prefix_caching=false"
            )
        if model.experts and ep > 1:
            _divides(model.experts.num_experts, "experts", **{"rollout.ep": ep})
        elif model.experts:
            _divides(model.experts.ffn_hidden_size, "channels of an expert", **size)
            if tp > model.experts.num_experts and model.experts.limits_rollout_tp:
                raise UserError(
                    f"rollout.tp={tp}: vLLM takes no more than the {model.experts.num_experts} experts; lower it"
                )
        elif ep > 1:
            raise UserError(f"rollout.ep={ep}: the model has no experts; remove it")
        return cls(ranks, tp, ep, model.experts.num_experts if model.experts else 0)

    @property
    def replicas(self) -> int:
        return self.ranks // self.tp

    def location(self, weight: Weight) -> int | None:
        """Return the weight's expert-parallel rank if it belongs to a single expert, or else None."""
        return None if weight.expert is None else weight.expert // (self.experts // self.ep)

    def shares(self, weight: Weight, rank: int) -> list[TensorSlice]:
        """Return the slices of the weight that vLLM's loader reads on this rank."""
        if weight.routed and self.ep > 1:
            return weight.expert_shares(rank % self.ep, self.experts // self.ep)
        return weight.tensor_shares(rank % self.tp, self.tp, VLLM_VOCABULARY_PADDING if weight.vocabulary else 1)

    def __str__(self) -> str:
        return f"DP {self.replicas}" + (f", TP {self.tp}" if self.tp > 1 else "") + (f", EP {self.ep}" * (self.ep > 1))


def _divides(total: int, what: str, **sizes: int) -> None:
    """Check that the product of the settings in `sizes` divides `total`, which is a number of `what`."""
    product = 1
    for size in sizes.values():
        product *= size
    if total % product:
        given = " x ".join(f"{key}={size}" for key, size in sizes.items() if size > 1)
        fitting = [str(size) for size in range(1, min(total, 256) + 1) if total % size == 0]
        more = ", or change gpus" if what == "ranks" else ""
        raise UserError(f"{given}: does not divide the {total} {what}; make it one of {', '.join(fitting)}{more}")


def _widths_divide(model: Architecture, key: str, size: int) -> None:
    if model.recurrent:
        _divides(model.recurrent.key_heads, "key heads of the recurrent layers", **{key: size})
    for mlp in model.distinct_mlps:
        if isinstance(mlp, Experts):
            _divides(mlp.shared_ffn_hidden_size, "channels of the shared experts", **{key: size})
        else:
            _divides(mlp.ffn_hidden_size, "channels of the MLP", **{key: size})


def _stages(train: Train, layers: int) -> tuple[int, ...]:
    """Return the number of layers in each pipeline stage.

    By default the first and last stages get fewer layers, because they also hold the embedding and the head.
    """
    pp, first, last = train.pp, train.first_stage_layers, train.last_stage_layers
    if pp > layers:
        raise UserError(f"train.pp={pp}: the model has only {layers} layers; lower it")
    if pp == 1:
        return (layers,)
    middle = -(-layers // pp)
    if layers - middle * (pp - 2) < 2:
        middle -= 1
    ends = layers - middle * (pp - 2)
    chosen = (ends - ends // 2, *[middle] * (pp - 2), ends // 2)
    if first is None and last is None:
        return chosen
    others, rest = pp - (first is not None) - (last is not None), layers - (first or 0) - (last or 0)
    each = rest // max(others, 1)
    if each * others != rest or (others and each < 1):
        given = train.model_dump(include={"first_stage_layers", "last_stage_layers"}, exclude_none=True)
        raise UserError(
            f"{' and '.join(f'train.{key}={value}' for key, value in given.items())}: leaves {rest} of the {layers} "
            f"layers for {others} other stage(s), which must be equal and not empty; remove it to get "
            f"{' + '.join(map(str, chosen))}"
        )
    return (first or each, *[each] * (pp - 2), last or each)
