"""Searches for the layout with the least estimated step time among those that fit in memory.

vLLM's layout and the trainer's affect different terms of the time, so each side's options are ranked on their own.
Memory takes longer to estimate than time, so the trainer's is estimated only for the fastest options. The order of the
options breaks ties, in favour of less parallelism.
"""

import contextlib
import functools
import heapq
import itertools
import math
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from launcher.checks.plan import memory
from launcher.checks.plan.fit import MARGIN, Fit
from launcher.checks.plan.memory import Engine, Trainer
from launcher.checks.plan.step_time import StepTime, Terms, Timer
from launcher.config import planning
from launcher.config.planning import Changes
from launcher.config.settings import Training
from launcher.jobs import layout as jobs
from launcher.jobs.layout import Layout
from trainer.config.budgets import GPU_TOKENS
from trainer.core import allocator
from trainer.core.errors import UserError
from trainer.models.parallel import TrainLayout

WIDE_MARGIN = 0.10  # the share of a GPU's memory that a chosen layout leaves free, if any layout can
MOST_GPUS = 4096
LARGEST = {"train.tp": 8, "train.pp": 32, "train.cp": 16, "train.ep": 64, "rollout.tp": 64}
SHARES = (0.6, 0.65, 0.7, 0.75, 0.8, 0.85)  # for `rollout.gpu_memory_utilization`
BUDGET, SAVINGS = "train.micro_batch_tokens", ("train.recompute", "train.optimizer_on_host")
BUDGETS = (1024, 2048, 4096, 8192, 16384, 32768)  # tokens per micro-batch and context-parallel rank
# A setting that costs a scarce resource is chosen only if it saves at least this share of the trainer's time.
DOUBLING_GAIN = 0.02  # twice the micro-batch, above the default, which needs more of the least certain memory
HOST_GAIN = 0.25  # the optimizer on the host, whose speed depends on CPUs that the estimate knows little about


@dataclass(frozen=True)
class Choice:
    """Values for the keys that apply to the run, and the time of a step with them."""

    changes: Changes
    time: StepTime


@dataclass(frozen=True)
class _Option:
    """One side's settings. `cost` is what it is ranked by."""

    changes: Changes
    terms: Terms
    cost: float


NO_SIDE = _Option({}, {}, 0)


def fastest(fit: Fit, free: Collection[str], job: Layout | None = None, base: Changes | None = None) -> Choice | None:
    """Return the fastest layout that fits, or None. Only the keys in `free` may differ from the run's settings.

    `job` and `base` describe another job than the run's own: its size, and the settings that go with that.
    """
    search = _Search(fit, fit.settings.changed(base or {}), job or fit.layout, free)
    return search.best(WIDE_MARGIN) or search.best(MARGIN)


def proposal(fit: Fit, free: Collection[str] = planning.KEYS, most_gpus: int = MOST_GPUS) -> Choice | None:
    """Return the fastest layout on the fewest GPUs that can hold the run, as changes to its settings, or None.

    The job is doubled until some layout fits.
    """
    settings, ranks = fit.settings, fit.layout.ranks
    per_node = settings.ranks_per_node or ranks
    for gpus in (ranks << doubling for doubling in range(13) if ranks << doubling <= max(most_gpus, ranks)):
        if gpus > per_node and (gpus % per_node or settings.cluster.scheduler == "local"):
            continue
        size: Changes = {}
        job = fit.layout
        if gpus > ranks:
            job = _enlarged(fit, -(-gpus // per_node), min(gpus, per_node))
            size = {"gpus": gpus, "rollout.gpus": settings.generators * gpus // ranks or settings.rollout.gpus}
            size |= {"nodes": job.nodes} if settings.nodes else {}  # which would contradict the new number
        # A split into stages belongs to one pipeline size.
        stages = dict.fromkeys(planning.STAGE_KEYS) if "train.pp" in free else {}
        if found := fastest(fit, free, job, size | stages):
            changes: Changes = size | found.changes | stages
            if not settings.value(BUDGET) and changes.get(BUDGET) == GPU_TOKENS * changes.get("train.cp", 1):
                del changes[BUDGET]  # it is the default
            return replace(found, changes={key: new for key, new in changes.items() if new != settings.value(key)})
    return None


def _enlarged(fit: Fit, nodes: int, tasks: int) -> Layout:
    """Return the run's job with more GPUs. It spans NVLink domains of several nodes only where the cluster has them."""
    cluster, job = fit.settings.cluster, fit.layout
    segments = cluster.nodes_per_rack and (job.nodes == 1 or job.nvlink_nodes > 1)
    segment = jobs.wanted_segment(cluster, nodes, tasks) if segments else None
    return replace(job, nodes=nodes, tasks_per_node=tasks, nvlink_nodes=segment or 1)


class _Search:
    def __init__(self, fit: Fit, settings: Training, job: Layout, free: Collection[str]) -> None:
        self._fit, self._settings, self._ranks, self._free = fit, settings, job.ranks, free
        self._timer, self._model = Timer(fit, job), fit.sizes.model
        self._engines = sorted(self._engine_options(), key=self._engine_rank) if settings.generates else []
        self._estimated: dict[tuple[Any, ...], Trainer] = {}

    def best(self, margin: float) -> Choice | None:
        """Return the fastest layout that leaves `margin` of each GPU's memory free."""
        settings = self._settings
        engines: Sequence[tuple[_Option, Engine | None]] = [(NO_SIDE, None)]
        if settings.generates:
            engines = [(option, engine) for option, engine in self._engines if self._engine_fits(engine, margin)]
        if not engines:
            return None
        best, least = None, (math.inf, math.inf)
        for option, weights in [(NO_SIDE, 0)] if settings.eval.only else self._fitting_trainers(margin):
            for engine_option, engine in engines:
                if not engine or self._can_sync(engine, weights, margin):
                    time = StepTime(engine_option.terms | option.terms, bool(settings.generators))
                    cost = (time.seconds + option.cost - sum(option.terms.values()), engine_option.cost + option.cost)
                    if cost < least:
                        best, least = Choice(option.changes | engine_option.changes, time), cost
                    if engine_option is engines[0][0]:  # a slower trainer cannot get a faster engine
                        return best
                    break
            if option.cost > least[1]:
                break
        return best

    def _values(self, key: str, options: Sequence[Any]) -> Sequence[Any]:
        return options if key in self._free else [self._settings.value(key)]

    def _sizes(self, key: str, ranks: int, most: float = math.inf) -> Sequence[int]:
        """Return the parallel sizes to try for a key. The layouts' own checks reject most of the invalid ones."""
        sizes = range(1, int(max(min(LARGEST[key], most), 1)) + 1)
        return self._values(key, [size for size in sizes if ranks % size == 0])

    def _engine_options(self) -> Iterator[tuple[_Option, Engine]]:
        settings, key = self._settings, "rollout.gpu_memory_utilization"
        # vLLM returns routes only without tensor parallelism, unless it is the trainer that asks for them.
        most = 1 if settings.rollout.vllm.get("enable_return_routed_experts") else math.inf
        for tp in self._sizes("rollout.tp", settings.generators or self._ranks, most):
            spread = [1, tp] if self._model.experts and tp > 1 else [1]
            shares = self._values(key, SHARES) if self._fit.on_gpu else [None]
            for ep, share in itertools.product(self._values("rollout.ep", spread), shares):
                changes: Changes = {"rollout.tp": tp} | ({"rollout.ep": ep} if self._model.experts else {})
                changes |= {key: share} if share else {}
                with contextlib.suppress(UserError):
                    if self._fit.on_gpu and "rollout.tp" in self._free:
                        allocator.check_all_reduce({**os.environ, **settings.cluster.env}, tp, settings.rollout.vllm)
                    engine = self._fit.estimator.engine(changed := settings.changed(changes), self._ranks)
                    terms = self._timer.generation(changed, engine)
                    yield _Option(changes, terms, sum(terms.values())), engine

    def _engine_rank(self, each: tuple[_Option, Engine]) -> tuple[float, int]:
        """Among equally fast shares of memory, prefer those that would also hold every response at its limit."""
        option, engine = each
        wanted = -(-self._timer.workload.round_samples // engine.layout.replicas)
        return round(option.cost, 6), max(wanted - engine.cache // engine.sequence, 0)

    def _engine_fits(self, engine: Engine, margin: float) -> bool:
        if not self._fit.capacity:
            return True
        # vLLM measures itself and keeps to its share, so the wider margin belongs inside that share: without room for
        # one sequence, it does not start.
        spare = engine.cache - engine.sequence >= (margin - MARGIN) * self._fit.capacity
        return spare and self._fit.holds(engine.parts) and self._can_sync(engine, 0, margin)

    def _can_sync(self, engine: Engine, weights: int, margin: float) -> bool:
        parts = self._fit.estimator.hand_over(self._settings, engine, weights)
        return self._settings.eval.only or self._fit.holds(parts, margin)

    def _fitting_trainers(self, margin: float) -> Iterator[tuple[_Option, int]]:
        """Yield the trainer's options that fit, fastest first, each with the bytes of its weights on a rank.

        Recomputation and the optimizer on the host only cost time, so they are tried once an option without them fails.
        """
        fit, order = self._fit, itertools.count()
        queue = [(round(each[0].cost, 6), next(order), *each) for each in self._plain_trainers]
        heapq.heapify(queue)
        tried = set()
        while queue:
            _, _, option, layout, leanest = heapq.heappop(queue)
            # If a layout does not fit with its most frugal settings, the others need not be estimated.
            if not self._holds(leanest, margin):
                continue
            if self._holds(option.changes, margin):
                trainer = self._memory(option.changes)
                if not fit.host_capacity or trainer.host <= fit.host_capacity:
                    yield option, trainer.state["weights"]
                continue
            for key in SAVINGS:
                changes = option.changes | {key: leanest.get(key)}
                if key in leanest and changes != option.changes and (values := tuple(changes.values())) not in tried:
                    tried.add(values)
                    slower = self._trainer_option(changes, layout)
                    heapq.heappush(queue, (round(slower.cost, 6), next(order), slower, layout, leanest))

    def _holds(self, changes: Changes, margin: float) -> bool:
        return all(self._fit.holds(parts, margin) for parts in self._memory(changes).phases.values())

    def _memory(self, changes: Changes) -> Trainer:
        if (key := tuple(changes.values())) not in self._estimated:
            self._estimated[key] = self._fit.estimator.trainer(self._settings.changed(changes), self._ranks)
        return self._estimated[key]

    def _trainer_option(self, changes: Changes, layout: TrainLayout) -> _Option:
        terms = self._timer.training(changed := self._settings.changed(changes), layout)
        doublings = max(math.log2(self._fit.estimator.budget(changed) / (GPU_TOKENS * layout.cp)), 0)
        handicap = DOUBLING_GAIN * doublings + HOST_GAIN * changed.train.optimizer_on_host
        return _Option(changes, terms, sum(terms.values()) * (1 + handicap))

    @functools.cached_property
    def _plain_trainers(self) -> list[tuple[_Option, TrainLayout, Changes]]:
        """Each layout and micro-batch without SAVINGS, and the settings that need the least memory in that layout."""
        fit, train, found = self._fit, self._settings.train, []
        if not fit.on_gpu:  # memory is not checked there, and so is not traded for time
            return [(self._trainer_option(sizes, layout), layout, sizes) for sizes, layout in self._layouts()]
        recomputes = any(name.startswith("recompute_") for name in train.megatron)
        savings = {"train.recompute": self._values("train.recompute", [recomputes, True])}
        if train.backend == "megatron":
            savings["train.optimizer_on_host"] = self._values("train.optimizer_on_host", [False, True])
        plain, lean = ({key: values[end] for key, values in savings.items()} for end in (0, -1))
        for sizes, layout in self._layouts():
            state = memory.state(self._settings, fit.sizes, layout, layout.pp // 2, fit.estimator.itemsize)
            if fit.holds({"state": state["weights"] + state["gradients"], "fixed": memory.FIXED}):
                budgets = self._values(BUDGET, self._budgets(layout.cp) if fit.estimator.packs else [None])
                leanest = sizes | {BUDGET: min(budgets)} | lean
                found += [(self._trainer_option(sizes | {BUDGET: n} | plain, layout), layout, leanest) for n in budgets]
        return found

    def _budgets(self, cp: int) -> list[int]:
        """Return the tokens per micro-batch to try, from the default outwards.

        One of them is the longest sample's length, because a smaller budget saves no memory in training.
        """
        budgets, longest = {tokens * cp for tokens in BUDGETS}, self._fit.estimator.longest
        budgets |= {longest} if min(budgets) < longest < max(budgets) else set()
        return sorted(budgets, key=lambda tokens: (abs(tokens - GPU_TOKENS * cp), tokens))

    def _layouts(self) -> Iterator[tuple[Changes, TrainLayout]]:
        """Yield the valid parallel sizes of the trainer, each with its layout."""
        fit, settings, model = self._fit, self._settings, self._model
        ranks, teacher = settings.training_ranks(self._ranks), fit.teacher.model if fit.teacher else None
        # Only the job can tell whether transformers has a tensor-parallel plan for a model without a family.
        known = model.has_family and (not teacher or teacher.has_family)
        options = {"train.tp": self._sizes("train.tp", ranks, math.inf if known else 1)}
        if settings.train.backend == "megatron":
            options["train.pp"] = self._sizes("train.pp", ranks)
            options["train.cp"] = self._sizes("train.cp", ranks, fit.estimator.longest / GPU_TOKENS)
            if model.experts or (teacher and teacher.experts):
                options["train.ep"] = self._sizes("train.ep", ranks)
        for values in sorted(itertools.product(*options.values()), key=math.prod):
            changed = settings.changed(sizes := dict(zip(options, values, strict=True)))
            if changed.train.sequence_parallel and changed.train.tp == 1:
                continue
            with contextlib.suppress(UserError):
                if teacher:
                    TrainLayout.of_teacher(changed, teacher, self._ranks)
                yield sizes, TrainLayout.of(changed, model, self._ranks, teacher)
