"""On-policy training: the trainer, the inference engine and a teacher take turns on the same GPUs."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from trainer.backends.teacher import Teacher
from trainer.batch.state import TrainState
from trainer.core.errors import CollectiveError
from trainer.evaluation import Evaluator
from trainer.placement.base import Placement
from trainer.rollout.collector import RolloutCollector
from trainer.rollout.engine import InferenceEngine
from trainer.tracking import Tracker
from trainer.weights.transfer import Transfer, complete


@dataclass
class Colocated(Placement):
    """The GPU stays with whoever asked for it last. The others' tensors are offloaded, and must not be used."""

    engine: InferenceEngine
    transfer: Transfer
    collector: RolloutCollector
    evaluator: Evaluator
    tracker: Tracker
    teacher: Teacher | None = None
    _holder: Literal["trainer", "engine", "teacher"] = field(default="trainer", init=False)

    def collect(self, state: TrainState) -> Iterator[None]:
        self.collector.runner.use_weights(state.optimizer_updates)
        return self.collector.collect(state, self)

    def evaluate(self, state: TrainState, step: int) -> dict[str, float]:
        self.collector.runner.use_weights(state.optimizer_updates)
        metrics, records = self.evaluator.generate(self.collector.runner, self.acquire_engine(), step)
        self.tracker.log_samples("eval", step, records)
        return metrics

    @contextlib.contextmanager
    def training(self, state: TrainState) -> Iterator[None]:
        if self.teacher:
            self._teach(self.teacher, state)
        with super().training(state):
            yield

    def close(self, error: CollectiveError | None) -> None:
        self.collector.runner.close(completed=error is None)

    def acquire_engine(self) -> InferenceEngine:
        """Sync the weights to the engine, and give it the GPU.

        Both sets of weights are on the GPU only during the sync, and then nothing else is.
        """
        policy = self.learner.policy
        if self._holder != "engine":
            self.to_trainer()
            with self.monitor.phase("handover"):
                policy.gradients.offload()
                policy.optimizer_state.offload()
                self.engine.wake("weights")
                tensors = self.transfer.stream(policy.read_for_engine, self.monitor.heartbeat)
                self.engine.load_weights(complete(tensors, self.transfer.route.wanted))
                self.measure_memory("handover")
                policy.weights.offload()
                self.engine.wake("kv_cache")
            self._holder = "engine"
        return self.engine

    def release_engine(self) -> None:
        self.to_trainer()

    def log_samples(self, step: int, records: list[dict[str, Any]]) -> None:
        self.tracker.log_samples("train", step, records)

    def to_trainer(self) -> None:
        policy = self.learner.policy
        if self._holder != "trainer":
            with self.monitor.phase("handback"):
                self._vacate()
                for part in (policy.weights, policy.optimizer_state, policy.gradients):
                    part.restore()
                self.measure_memory("handback")
            self._holder = "trainer"

    def _teach(self, teacher: Teacher, state: TrainState) -> None:
        """Run the teacher on the samples of the remaining updates."""
        minibatches = state.batch.minibatches(self.config.algorithm, self.world.rank, self.world.size)
        if not (remaining := minibatches[state.batch.updates_done :]):
            return
        with self.monitor.phase("handover"):
            self._vacate()
            teacher.weights.restore()
        self._holder = "teacher"
        with self.monitor.phase("teach"):
            for samples in remaining:  # one at a time, so that a resumed step packs them alike and gets the same bits
                self.learner.teacher_forward(teacher, samples)

    def _vacate(self) -> None:
        """Free the GPU of whoever holds it."""
        policy = self.learner.policy
        if self._holder == "engine":
            self.measure_memory("generate")
            self.engine.sleep()
        elif self.teacher and self._holder == "teacher":
            self.measure_memory("teach")
            self.teacher.weights.offload()
        else:
            for part in (policy.gradients, policy.optimizer_state, policy.weights):
                part.offload()
