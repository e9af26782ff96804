"""Estimates the memory of the most heavily loaded rank in each phase of a step."""

import functools
from dataclasses import dataclass

from launcher.checks.plan import activations
from launcher.checks.plan import engine as vllm
from launcher.checks.plan.micro_batch import packs
from launcher.checks.plan.sizes import Sizes
from launcher.config.settings import Training
from trainer.config.budgets import CPU_TOKENS, GPU_TOKENS
from trainer.models.parallel import RolloutLayout, TrainLayout

GIB = 2**30
# Assumed, and not measured on a GPU.
FIXED = 4 * GIB  # CUDA's context, NCCL's buffers, and what vLLM keeps while it sleeps
KEPT_TOKENS = 256  # in the set that `rollout.top_p` keeps at one position, if `rollout.top_k` does not limit it

Parts = dict[str, int]


@dataclass(frozen=True)
class Engine:
    """The memory of one rank of vLLM, in bytes."""

    layout: RolloutLayout
    weights: int
    held: int  # the weights and the LoRA adapters
    parts: Parts
    cache: int  # what its share of the GPU leaves for the KV cache
    sequence: int  # the cache of one full-length sequence


@dataclass(frozen=True)
class Trainer:
    """The memory of the trainer's fullest rank, in bytes."""

    layout: TrainLayout
    phases: dict[str, Parts]
    state: Parts
    weights: Parts  # of the model and of the teacher
    host: int


@dataclass(frozen=True)
class Memory:
    """A run's estimated memory in bytes, and the layouts that the estimate is for."""

    phases: dict[str, Parts]
    host: int  # for one rank
    checkpoint: int
    sequences: int | None  # the number of full-length sequences that one vLLM replica's KV cache holds
    training: TrainLayout | None
    rollout: RolloutLayout | None
    weights: Parts  # the weights alone that the fullest rank holds: the trainer's, vLLM's and the teacher's

    @property
    def peak(self) -> int:
        return max(sum(parts.values()) for parts in self.phases.values())


def state(settings: Training, sizes: Sizes, layout: TrainLayout, stage: int, itemsize: int) -> Parts:
    """Return the bytes of one rank's weights, gradients and optimizer state, whether on the GPU or on the host."""
    held = sizes.stage(layout, stage)
    if settings.train.backend == "megatron":
        own = held.dense // (layout.replicas * layout.cp) + held.routed // (layout.stage_ranks // layout.ep)
        weights, optimizer = itemsize * (held.frozen + held.trained), (8 if itemsize == 4 else 12) * own
        return {"weights": weights, "gradients": 4 * held.trained, "optimizer": optimizer}
    unsharded = sizes.tables - sizes.tables // layout.tp  # the embedding and the head
    if settings.lora.rank:
        frozen, own = (held.frozen + unsharded) // layout.replicas, sizes.trained
    else:
        frozen, own = 0, (held.trained + unsharded) // layout.replicas
    return {"weights": itemsize * frozen + 4 * own, "gradients": 4 * own, "optimizer": 8 * own}


def work(
    settings: Training,
    sizes: Sizes,
    layout: TrainLayout,
    stage: int,
    tokens: int,
    itemsize: int,
    image_share: float = 0,
) -> int:
    """Return the bytes that a forward and backward pass needs in addition to the state."""
    kept = activations.peak(settings, sizes.model, layout, stage, tokens, itemsize, image_share)
    if settings.train.backend == "megatron":
        return kept
    # FSDP has gathered the embedding, the head and two layers.
    model, layer = sizes.model, (sizes.total - sizes.tables) // (sizes.model.num_layers * layout.tp)
    kept += itemsize * (sizes.tables + 2 * layer)
    if settings.lora.rank:
        return kept
    # The head's gradient waits for the embedding's, while each layer's is reduced in float32. The two are reduced last,
    # when the activations are gone.
    return max(kept + itemsize * model.vocabulary * model.hidden + 4 * layer, (itemsize + 4) * sizes.tables)


class Estimator:
    """Estimates a run's memory in any layout, on GPUs of `capacity` bytes.

    Its methods take the run's settings with the layout in question, and raise UserError if that layout is invalid.
    """

    def __init__(self, settings: Training, sizes: Sizes, teacher: Sizes | None, capacity: int, on_gpu: bool) -> None:
        self.sizes, self.teacher, self.capacity, self.on_gpu = sizes, teacher, capacity, on_gpu
        self.itemsize = 2 if on_gpu or settings.model.dtype == "bfloat16" else 4
        self.longest = settings.longest(sizes.model.max_positions)
        self.packs = packs(settings, sizes.model)
        self._fixed = {"fixed": FIXED * on_gpu}
        self._adapters = functools.cache(lambda tp: vllm.adapter_bytes(settings, sizes.model, tp, self.itemsize))
        self._replayed = _replayed_bytes(settings, sizes) * self.longest

    def whole(self, settings: Training, ranks: int) -> Memory:
        """Return the memory of the run on `ranks` GPUs."""
        engine = self.engine(settings, ranks) if settings.generates else None
        return self.combined(settings, engine, None if settings.eval.only else self.trainer(settings, ranks))

    def budget(self, settings: Training) -> int:
        """Return the tokens that are packed into one micro-batch. A sample that is longer goes alone."""
        if not self.packs:
            return 1
        return settings.train.micro_batch_tokens or (GPU_TOKENS if self.on_gpu else CPU_TOKENS) * settings.train.cp

    def forward_budget(self, settings: Training) -> int:
        """Return the same for a pass without gradients."""
        return (settings.train.logprob_batch_tokens or 2 * self.budget(settings)) if self.packs else 1

    def engine(self, settings: Training, ranks: int) -> Engine:
        model = self.sizes.model
        layout = RolloutLayout.of(settings, model, ranks)
        weights = self.itemsize * self.sizes.engine(layout)
        sequence = model.cached_bytes(layout.tp, self.itemsize, self.longest)
        held = weights + self._adapters(layout.tp)
        used = held + (vllm.work(settings, model, layout) if self.on_gpu else 0)
        cache = int(settings.rollout.gpu_memory_utilization * self.capacity) - used if self.on_gpu else 2 * GIB
        parts = {"vLLM": used, "cache": max(cache, sequence)} | self._fixed
        return Engine(layout, weights, held, parts, max(cache, 0), sequence)

    def trainer(self, settings: Training, ranks: int) -> Trainer:
        sizes, train, algorithm, itemsize = self.sizes, settings.train, settings.algorithm, self.itemsize
        layout = TrainLayout.of(settings, sizes.model, ranks, self.teacher.model if self.teacher else None)
        tokens, forward_tokens = (max(n, self.longest) for n in (self.budget(settings), self.forward_budget(settings)))
        images = settings.plan.image_share
        stages = [state(settings, sizes, layout, stage, itemsize) for stage in range(layout.pp)]
        trains = []
        for stage in _demanding_stages(sizes, layout):
            passing = max(
                work(settings, sizes, layout, stage, tokens, itemsize, images),
                activations.forward_peak(settings, sizes.model, layout, stage, forward_tokens, itemsize, images),
            )
            on_gpu = stages[stage]["optimizer"] * (not train.optimizer_on_host)
            trains.append(stages[stage] | {"optimizer": on_gpu, "activations": passing})
        phases = {"train": max(trains, key=lambda parts: sum(parts.values())) | self._fixed}
        alone = {"the trainer": max(parts["weights"] for parts in stages)}
        fullest = max(stages, key=lambda parts: sum(parts.values()))
        weights = fullest["weights"]
        # A save copies the rank's share of the state. Everything else that is not on the GPU waits on the host.
        host = 12 * sizes.trained // layout.ranks * (2 if settings.generators else 1)
        host += weights * ((algorithm.needs_reference and not settings.lora.rank) + 2 * bool(settings.generators))
        # A rank has the samples that it owns, and those that its replica trains on in one update.
        samples = algorithm.samples_per_step
        host += self._replayed * (
            -(-samples // layout.ranks) - (-samples // algorithm.updates_per_step // layout.replicas)
        )
        if settings.generates:
            host += 2 * self._adapters(1)  # as they arrive, and vLLM's pinned copy
        if train.optimizer_on_host:
            host += fullest["optimizer"] * 4 // 3
        if settings.generates and not settings.generators:
            host += weights + fullest["optimizer"] * (not train.optimizer_on_host)
        if self.teacher:
            teaching = self._teaching(settings, self.teacher, ranks, forward_tokens)
            phases["teach"], alone["the teacher"], host = teaching, teaching["teacher"], host + teaching["teacher"]
        return Trainer(layout, phases, fullest, alone, host)

    def hand_over(self, settings: Training, engine: Engine, weights: int) -> Parts:
        """Return the memory of the weight sync. `weights` are the trainer's, which a colocated rank still holds."""
        buckets = int(2 * settings.rollout.bucket_mib * 2**20) + 2 * self.itemsize * self.sizes.largest
        beside = engine.parts if settings.generators else {"weights": weights, "vLLM": engine.held} | self._fixed
        return beside | {"buckets": buckets}

    def combined(self, settings: Training, engine: Engine | None, trainer: Trainer | None) -> Memory:
        """Return the memory of a run with this engine and this trainer, which meet in the weight sync."""
        phases = {"generate": engine.parts} if engine else {}
        sequences, rollout = (engine.cache // engine.sequence, engine.layout) if engine else (None, None)
        alone = {"vLLM": engine.weights} if engine else {}
        if not trainer:
            return Memory(phases, 0, 0, sequences, None, rollout, alone)
        phases |= trainer.phases
        if engine:
            phases["hand-over"] = self.hand_over(settings, engine, trainer.state["weights"])
        checkpoint = 12 * self.sizes.trained
        return Memory(phases, trainer.host, checkpoint, sequences, trainer.layout, rollout, alone | trainer.weights)

    def _teaching(self, settings: Training, teacher: Sizes, ranks: int, tokens: int) -> Parts:
        layout = TrainLayout.of_teacher(settings, teacher.model, ranks)
        stages = (teacher.stage(layout, stage) for stage in range(layout.pp))
        held = self.itemsize * max(each.frozen + each.trained for each in stages)
        held //= layout.replicas if settings.train.backend == "fsdp" else 1
        passing = max(
            activations.forward_peak(
                settings, teacher.model, layout, stage, tokens, self.itemsize, settings.plan.image_share
            )
            for stage in {layout.pp - 1} | ({0} if settings.plan.image_share else set())
        )
        return {"teacher": held, "activations": passing} | self._fixed


def _demanding_stages(sizes: Sizes, layout: TrainLayout) -> list[int]:
    """Return the stages that may be the fullest. Of equal middle stages, the first has most micro-batches in flight."""
    first_of_kind: dict[object, int] = {}
    for stage in range(1, layout.pp - 1):
        first_of_kind.setdefault(sizes.stage(layout, stage), stage)
    return sorted({0, *first_of_kind.values(), layout.pp - 1})


def _replayed_bytes(settings: Training, sizes: Sizes) -> int:
    """Return the host bytes per token of what the trainer replays: the kept set of top-p or top-k, and the routes."""
    rollout, experts = settings.rollout, sizes.model.experts
    kept = min(rollout.top_k or KEPT_TOKENS, sizes.model.vocabulary)
    found = 4 * (1 + kept) if rollout.cuts_distribution else 0
    if settings.train.routing_replay and experts:
        found += sizes.model.num_layers * experts.top_k * (1 if experts.num_experts <= 256 else 2)
    return found
