"""Estimates the seconds of a training step, and says what takes most of them."""

import functools
from dataclasses import dataclass

from launcher.checks.plan.fit import Fit
from launcher.checks.plan.generation_time import Replica
from launcher.checks.plan.hardware import Hardware
from launcher.checks.plan.layer_costs import ModelCosts
from launcher.checks.plan.memory import Engine
from launcher.checks.plan.training_time import Network
from launcher.checks.plan.workload import Workload
from launcher.config.settings import Training
from launcher.jobs.layout import Layout
from trainer.models.parallel import TrainLayout

TENSOR_SECONDS = 100e-6  # of Python, to send one tensor and load it into vLLM
WAKE_SECONDS = 1.0  # in which vLLM frees its GPU memory and allocates it again
# Each term of a step, and how `plan` describes it.
GENERATION_TERMS = {
    "prefill": "computing the prompts",
    "decode": "decoding",
    "cache_waves": "a KV cache that holds too few sequences",
    "tail": "waiting for the longest responses",
}
TRAINING_TERMS = {
    "compute": "the forward and backward passes",
    "recompute": "recomputing activations",
    "logprobs": "the passes without gradients",
    "communication": "the trainer's communication",
    "bubbles": "pipeline stages that wait for each other",
    "optimizer": "the optimizer",
}
SYNC_TERMS = {"weight_sync": "the weight sync", "offload": "copying the trainer's state to the host and back"}
TERMS = GENERATION_TERMS | TRAINING_TERMS | SYNC_TERMS

Terms = dict[str, float]  # seconds, by the keys of TERMS


@dataclass(frozen=True)
class StepTime:
    """The estimated seconds of a step, by cause."""

    terms: Terms
    overlapped: bool  # generation and training run at the same time, on different GPUs

    def part(self, names: dict[str, str]) -> float:
        return sum(self.terms.get(name, 0) for name in names)

    @property
    def seconds(self) -> float:
        sides = (self.part(GENERATION_TERMS), self.part(TRAINING_TERMS))
        return (max(sides) if self.overlapped else sum(sides)) + self.part(SYNC_TERMS)

    @property
    def limit(self) -> str:
        """The largest of the terms that the step waits for."""
        hidden = min(GENERATION_TERMS, TRAINING_TERMS, key=self.part) if self.overlapped else {}
        return max((name for name in self.terms if name not in hidden), key=self.terms.__getitem__)


class Timer:
    """Estimates the time of a run's steps in any layout, on a job of one size.

    Its methods take the run's settings with the layout in question.
    """

    def __init__(self, fit: Fit, job: Layout) -> None:
        self._fit, self._ranks, self._itemsize = fit, job.ranks, fit.estimator.itemsize
        self.hardware, self.workload = (
            Hardware.of(fit.settings.cluster, job),
            Workload.of(fit.settings, fit.sizes.model),
        )
        self._costs = ModelCosts(fit.sizes.model)
        self._teacher_costs = ModelCosts(fit.teacher.model) if fit.teacher else None
        self._network = functools.cache(self._build)

    def step(self, settings: Training) -> StepTime:
        """Return the time of a step. For a run that only evaluates, it is that of one round of generation."""
        terms = (
            self.generation(settings, self._fit.estimator.engine(settings, self._ranks)) if settings.generates else {}
        )
        if not settings.eval.only:
            teacher = self._fit.teacher.model if self._fit.teacher else None
            terms |= self.training(settings, TrainLayout.of(settings, self._fit.sizes.model, self._ranks, teacher))
        return StepTime(terms, bool(settings.generators))

    def generation(self, settings: Training, engine: Engine) -> Terms:
        """Return the terms that depend on vLLM's layout."""
        one_round = Replica(settings, self._costs, self.hardware, engine, self._itemsize).round(self.workload)
        terms = {name: self.workload.rounds * seconds for name, seconds in one_round.items()}
        speeds = self.hardware.speeds
        link = speeds.nvlink if self._ranks <= self.hardware.domain else speeds.network
        waking = WAKE_SECONDS * (self._fit.on_gpu and not settings.generators)
        terms["weight_sync"] = engine.held / link + self._fit.sizes.tensors * TENSOR_SECONDS + waking
        return self._slowed(terms)

    def training(self, settings: Training, layout: TrainLayout) -> Terms:
        """Return the terms that depend on the trainer's layout and settings."""
        train, algorithm, network = settings.train, settings.algorithm, self._network(layout, False)
        updates, budget = algorithm.updates_per_step, self._fit.estimator.budget(settings)
        samples, forward_budget = algorithm.samples_per_step / updates, self._fit.estimator.forward_budget(settings)
        update = network.run(samples, budget, backward=True, recompute=train.recompute)
        update["communication"] += network.reduction()
        update["optimizer"] = network.optimizer(train.optimizer_on_host)
        terms = {name: updates * seconds for name, seconds in update.items()}
        # Every minibatch but the first needs its old log-probs, and each may need the reference's.
        passes = (updates - 1) * settings.generates + updates * algorithm.needs_reference
        terms["logprobs"] = passes * sum(network.run(samples, forward_budget).values()) if passes else 0.0
        state, copied = network.state, 0.0
        if algorithm.needs_reference and not settings.lora.rank:  # it changes places with the policy's weights
            copied += 3 * updates * state["weights"]
        if settings.generates and not settings.generators:  # frozen weights go to the host only once
            copied += state["weights"] * (1 if settings.lora.rank else 2)
            copied += 2 * state["optimizer"] * (not train.optimizer_on_host)
        if self._fit.teacher:
            teacher = self._network(TrainLayout.of_teacher(settings, self._fit.teacher.model, self._ranks), True)
            terms["logprobs"] += sum(teacher.run(algorithm.samples_per_step, forward_budget).values())
            copied += teacher.state["weights"]
        return self._slowed(terms | {"offload": copied / self.hardware.speeds.host_link})

    def _slowed(self, terms: Terms) -> Terms:
        return {name: seconds * self.hardware.speeds.slowdown for name, seconds in terms.items()}

    def _build(self, layout: TrainLayout, of_teacher: bool) -> Network:
        sizes, costs = (self._fit.teacher, self._teacher_costs) if of_teacher else (self._fit.sizes, self._costs)
        assert sizes and costs
        return Network(self._fit.settings, sizes, costs, layout, self.hardware, self.workload, self._itemsize)
