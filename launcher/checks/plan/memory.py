"""Estimates the memory of the most heavily loaded rank in each phase of a step."""

from dataclasses import dataclass

from launcher.checks.plan import activations
from launcher.checks.plan import engine as vllm
from launcher.checks.plan.sizes import Sizes
from launcher.config.settings import Training
from trainer.config.budgets import CPU_TOKENS, GPU_TOKENS
from trainer.models.parallel import RolloutLayout, TrainLayout

GIB = 2**30
# Assumed, and not measured on a GPU.
FIXED = 4 * GIB  # CUDA's context, NCCL's buffers, and what vLLM keeps while it sleeps

Parts = dict[str, int]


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


def work(settings: Training, sizes: Sizes, layout: TrainLayout, stage: int, tokens: int, itemsize: int) -> int:
    """Return the bytes that a forward and backward pass needs in addition to the state."""
    kept = activations.peak(settings, sizes.model, layout, stage, tokens, itemsize)
    if settings.train.backend == "megatron":
        return kept
    # FSDP gathers the embedding, the head and two layers, and a gradient of each waits to be reduced.
    return kept + (itemsize + 4) * (
        sizes.tables + 2 * (sizes.total - sizes.tables) // (sizes.model.num_layers * layout.tp)
    )


def estimate(
    settings: Training, sizes: Sizes, teacher: Sizes | None, ranks: int, capacity: int, on_gpu: bool
) -> Memory:
    """Return the memory of a run on `ranks` GPUs of `capacity` bytes. Raise UserError if its layout is invalid."""
    model, train = sizes.model, settings.train
    itemsize = 2 if on_gpu or settings.model.dtype == "bfloat16" else 4
    fixed, longest = {"fixed": FIXED * on_gpu}, settings.longest(model.max_positions)
    rollout = RolloutLayout.of(settings, model, ranks) if settings.generates else None
    phases: dict[str, Parts] = {}
    alone: Parts = {}
    sequences, engine = None, 0
    if rollout:
        engine, sequence = itemsize * sizes.engine(rollout), itemsize * longest * model.cached_numbers(rollout.tp)
        alone["vLLM"] = engine
        engine += vllm.adapter_bytes(settings, model, rollout.tp, itemsize)
        engine_work = vllm.work(settings, model, rollout) if on_gpu else 0
        available = (
            int(settings.rollout.gpu_memory_utilization * capacity) - engine - engine_work if on_gpu else 2 * GIB
        )
        sequences = max(available, 0) // sequence
        phases["generate"] = {"vLLM": engine + engine_work, "cache": max(available, sequence)} | fixed
    if settings.eval.only:
        return Memory(phases, 0, 0, sequences, None, rollout, alone)

    layout = TrainLayout.of(settings, model, ranks, teacher.model if teacher else None)
    budget = train.micro_batch_tokens or (GPU_TOKENS if on_gpu else CPU_TOKENS) * train.cp
    tokens, forward_tokens = max(budget, longest), max(train.logprob_batch_tokens or 2 * budget, longest)
    stages = [state(settings, sizes, layout, stage, itemsize) for stage in range(layout.pp)]
    alone["the trainer"] = max(parts["weights"] for parts in stages)
    trains = []
    for stage, parts in enumerate(stages):
        passing = work(settings, sizes, layout, stage, tokens, itemsize)
        passing = max(passing, activations.forward_peak(settings, model, layout, stage, forward_tokens, itemsize))
        trains.append(parts | {"optimizer": parts["optimizer"] * (not train.optimizer_on_host), "activations": passing})
    phases["train"] = max(trains, key=lambda parts: sum(parts.values())) | fixed
    fullest = max(stages, key=lambda parts: sum(parts.values()))
    weights, checkpoint = fullest["weights"], 12 * sizes.trained
    # A save copies the rank's share of the state. Everything else that is not on the GPU waits on the host.
    host = checkpoint // layout.ranks * (2 if settings.generators else 1)
    host += weights * ((settings.algorithm.needs_reference and not settings.lora.rank) + 2 * bool(settings.generators))
    if rollout:
        buckets = {"buckets": int(2 * settings.rollout.bucket_mib * 2**20) + 2 * itemsize * sizes.largest}
        beside = phases["generate"] if settings.generators else {"weights": weights, "vLLM": engine} | fixed
        phases["hand-over"] = beside | buckets
        host += 2 * vllm.adapter_bytes(settings, model, 1, itemsize)  # as they arrive, and vLLM's pinned copy
    if train.optimizer_on_host:
        host += fullest["optimizer"] * 4 // 3
    if rollout and not settings.generators:
        host += weights + fullest["optimizer"] * (not train.optimizer_on_host)
    if teacher:
        teacher_layout = TrainLayout.of_teacher(settings, teacher.model, ranks)
        held = max(
            teacher.stage(teacher_layout, stage).frozen + teacher.stage(teacher_layout, stage).trained
            for stage in range(teacher_layout.pp)
        )
        held = itemsize * held // (teacher_layout.replicas if train.backend == "fsdp" else 1)
        alone["the teacher"] = held
        passing = activations.forward_peak(
            settings, teacher.model, teacher_layout, teacher_layout.pp - 1, forward_tokens, itemsize
        )
        phases["teach"], host = {"teacher": held, "activations": passing} | fixed, host + held
    return Memory(phases, host, checkpoint, sequences, layout, rollout, alone)
