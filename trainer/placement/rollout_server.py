"""What a rank that only generates runs in place of the training loop."""

from dataclasses import dataclass, field, replace
from typing import Any

from trainer.batch.state import TrainState
from trainer.config import Config
from trainer.core.errors import CollectiveError, Stop
from trainer.devices import Device
from trainer.evaluation import Evaluator
from trainer.placement.channel import Channel, Evaluate, Exit, Generate, Generated, SyncWeights
from trainer.rollout.collector import RolloutCollector
from trainer.rollout.engine import InferenceEngine
from trainer.runtime import profiling
from trainer.runtime.compile_cache import CompileCache
from trainer.runtime.distributed import ControlGroup
from trainer.runtime.monitor import Monitor
from trainer.runtime.rescue import Save
from trainer.weights.transfer import Transfer, complete


@dataclass
class RolloutServer:
    """Obeys the commands of `OneStepOff`. A checkpoint needs nothing that it keeps between them."""

    config: Config
    channel: Channel
    engine: InferenceEngine
    transfer: Transfer
    collector: RolloutCollector
    evaluator: Evaluator
    compile_cache: CompileCache
    device: Device
    world: ControlGroup  # the generator ranks
    monitor: Monitor
    _awake: bool = field(default=False, init=False)
    _records: list[dict[str, Any]] = field(default_factory=list, init=False)

    def run(self) -> None:
        """Serve until the training ranks end, and then end in the same way as they do."""
        while True:
            with self.monitor.waiting("wait"):
                command = self.channel.command()
            match command:
                case SyncWeights():
                    self._sync_weights()
                    self.collector.runner.use_weights(command.optimizer_updates)
                case Generate():
                    self._generate(command)
                case Evaluate():
                    self._evaluate(command)
                case Exit(error=None):
                    return
                case Exit(error=CollectiveError() as error):
                    raise error

    def prepare_last_save(self) -> Save:
        """A generator rank has nothing to save, but must not exit while the training ranks do."""
        return lambda: None

    def close(self, error: CollectiveError | None) -> None:
        self.collector.runner.close(completed=error is None)

    def acquire_engine(self) -> InferenceEngine:
        return self.engine

    def release_engine(self) -> None:
        pass

    def log_samples(self, step: int, records: list[dict[str, Any]]) -> None:
        self._records = records

    def _sync_weights(self) -> None:
        with self.monitor.phase("handover"):
            if not self._awake:
                self.engine.wake("weights")
            tensors = self.transfer.stream(None, self.monitor.heartbeat)
            self.engine.load_weights(complete(tensors, self.transfer.route.wanted))
            if not self._awake:
                self.engine.wake("kv_cache")
        self._awake = True

    def _generate(self, command: Generate) -> None:
        state, self._records = TrainState(command.step - 1, command.data_position, batch=command.batch), []
        self.monitor.seconds.clear()

        ended_by = None
        try:
            if command.step <= self.config.train.steps:
                self._collect(state, command.step)
        except CollectiveError as error:
            ended_by = error
        if self.channel.meet("wait", ended_by):
            return
        seconds = {phase: value for phase, value in self.monitor.seconds.items() if phase in ("generate", "score")}
        memory, batch = int(self.world.max([self.device.used_bytes()])[0]), state.batch
        with self.monitor.phase("handback"):
            self.channel.reply(
                Generated(replace(batch, samples=[]), state.data_position, seconds, memory, self._records)
            )
            partition = batch.partition(self.config.algorithm, self.channel.trainers)
            self.channel.samples(batch.by_owner(partition, self.channel.all_ranks.size))

    def _collect(self, state: TrainState, step: int) -> None:
        with profiling.of_step(self.config, self.monitor, self.world.rank, step, "-generate"):
            for _ in self.collector.collect(state, self):
                if self.world.any(self.monitor.should_stop())[0]:
                    raise Stop
        self.compile_cache.keep()

    def _evaluate(self, command: Evaluate) -> None:
        result, ended_by = None, None
        try:
            result = self.evaluator.generate(self.collector.runner, self.engine, command.step)
        except CollectiveError as error:
            ended_by = error
        if not self.channel.meet("evaluate", ended_by):
            self.channel.reply(result)
