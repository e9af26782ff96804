"""The interface through which the loop gets its batches and its GPUs, and the placement of a run that only trains."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

from trainer.batch.state import RolloutBatch, TrainState
from trainer.config import Config
from trainer.core.errors import CollectiveError
from trainer.devices import Device
from trainer.evaluation import Evaluator
from trainer.learner import Learner
from trainer.prompts.mixture import Prompts
from trainer.rollout.collector import read_conversations
from trainer.runtime.distributed import ControlGroup
from trainer.runtime.monitor import Monitor
from trainer.tracking import Usage


@dataclass
class Placement(ABC):
    """Decides where and when batches are generated. All training ranks call its methods together."""

    config: Config
    learner: Learner
    device: Device
    world: ControlGroup
    monitor: Monitor
    usage: Usage = field(default_factory=Usage, init=False)

    @abstractmethod
    def collect(self, state: TrainState) -> Iterator[None]:
        """Fill `state.batch`, and yield wherever the state can be saved."""

    @abstractmethod
    def evaluate(self, state: TrainState, step: int) -> dict[str, float]:
        """Evaluate the current weights, which are those of `step`, and return the metrics."""

    @contextlib.contextmanager
    def training(self, state: TrainState) -> Iterator[None]:
        """Give the GPUs to the trainer, for the updates on `state.batch`."""
        self.to_trainer()
        yield
        self.measure_memory("train")

    def next_batch(self) -> RolloutBatch:
        """End a step, and return the next step's batch as far as it has been collected."""
        return RolloutBatch()

    def to_trainer(self) -> None:  # noqa: B027 - only a placement that offloads the trainer has work to do
        """Bring the trainer's weights and optimizer state onto the GPU, if they are not there."""

    def close(self, error: CollectiveError | None) -> None:  # noqa: B027 - only a placement that generates has work
        """End the attempt, which has completed or is about to raise `error`."""

    def measure_memory(self, phase: str) -> None:
        """Record the memory in use at the end of a phase. torch keeps what it has freed, so this is near the peak."""
        self.usage.memory_bytes[phase] = self.device.used_bytes()


@dataclass
class TrainOnly(Placement):
    """Reads whole conversations from the data. There is no inference engine, so the trainer keeps the GPUs."""

    conversations: Prompts
    evaluator: Evaluator

    def collect(self, state: TrainState) -> Iterator[None]:
        with self.monitor.phase("read"):
            read_conversations(self.config, self.conversations, state, self.world)
        yield

    def evaluate(self, state: TrainState, step: int) -> dict[str, float]:
        return self.evaluator.loss(self.learner)
