"""One-step-off-policy training: while batch n trains, other GPUs generate batch n + 1 with the older weights."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from torch import Tensor

from trainer.batch.state import RolloutBatch, TrainState
from trainer.checkpoints.checkpointer import Checkpointer
from trainer.core.errors import CollectiveError
from trainer.placement.base import Placement
from trainer.placement.channel import Channel, Evaluate, Exit, Generate, Generated, SyncWeights
from trainer.tracking import Tracker
from trainer.weights.transfer import Transfer, complete

CHECKED = 8  # one sample in this many is also run under the weights that generated it, to compare the engines


@dataclass
class OneStepOff(Placement):
    """The training ranks' side. It sends commands to a `RolloutServer` on the other ranks."""

    channel: Channel
    transfer: Transfer
    checkpoints: Checkpointer
    tracker: Tracker
    _synced_updates: int | None = field(default=None, init=False)  # the version of the weights that the engine has
    _rollout_weights: list[Tensor] = field(default_factory=list, init=False)  # a copy of those, on the host
    _next: RolloutBatch = field(default_factory=RolloutBatch, init=False)

    def collect(self, state: TrainState) -> Iterator[None]:
        """Wait for a batch that could not be generated ahead, such as the first."""
        self._sync_weights(state)
        self.channel.command(Generate(state.step + 1, state.data_position, replace(state.batch, samples=[])))
        state.batch = self._receive_batch(state, state.step + 1)
        yield from ()  # the state is only saved again once the next batch is being generated

    def evaluate(self, state: TrainState, step: int) -> dict[str, float]:
        self._sync_weights(state)
        self.channel.command(Evaluate(step))
        if error := self.channel.meet("evaluate"):
            raise error
        metrics, records = self.channel.reply()
        self.tracker.log_samples("eval", step, records)
        return dict(metrics)

    @contextlib.contextmanager
    def training(self, state: TrainState) -> Iterator[None]:
        """Have the next batch generated during the updates, and wait for it afterwards."""
        following, policy = state.step + 2, self.learner.policy
        if following <= self.config.train.steps:
            self._sync_weights(state)
        self.channel.command(Generate(following, state.data_position, RolloutBatch()))
        with self.monitor.phase("save"):
            # The first update destroys the weights that generate the next batch, so a stop must go back to here.
            self.checkpoints.hold(state)
            self._rollout_weights = policy.weights.copy_out(self._rollout_weights)
        try:
            yield
        except CollectiveError as error:
            self.channel.meet("wait", error)
            raise
        self._next = self._receive_batch(state, following)
        self.measure_memory("train")
        if self._next.full:
            with self.monitor.phase("check"), policy.weights.replaced(self._rollout_weights):
                sums = self.learner.measure([sample for sample in self._next.samples if sample.id % CHECKED == 0])
            self._next.add_sums({"checked_error": sums["prob_error"], "checked_tokens": sums["response_tokens"]})
            self._next.generated_ahead = True

    def next_batch(self) -> RolloutBatch:
        self.usage.overlapped_seconds = {}
        self.checkpoints.release()
        return self._next

    def close(self, error: CollectiveError | None) -> None:
        self.channel.command(Exit(error))

    def _sync_weights(self, state: TrainState) -> None:
        if state.optimizer_updates == self._synced_updates:
            return
        self.channel.command(SyncWeights(state.optimizer_updates))
        with self.monitor.phase("handover"):
            tensors = self.transfer.stream(self.learner.policy.read_for_engine, self.monitor.heartbeat)
            next(complete(tensors, self.transfer.route.wanted), None)  # a trainer receives none, so this sends them all
            self.measure_memory("handover")
        self._synced_updates = state.optimizer_updates

    def _receive_batch(self, state: TrainState, step: int) -> RolloutBatch:
        """Wait for the reply to `Generate`, and return the batch with this rank's samples."""
        if error := self.channel.meet("wait"):
            raise error
        with self.monitor.phase("handback"):
            reply: Generated = self.channel.reply()
            reply.batch.samples = self.channel.samples()
        state.data_position, self.usage.memory_bytes["generate"] = reply.data_position, reply.memory_bytes
        for phase, seconds in reply.phase_seconds.items():
            self.usage.overlapped_seconds[phase] = self.usage.overlapped_seconds.get(phase, 0) + seconds
        self.tracker.log_samples("train", step, reply.records)
        return reply.batch
