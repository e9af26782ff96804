"""The messages between the training ranks and the ranks that only generate."""

from dataclasses import dataclass, field
from typing import Any

from trainer.batch.samples import Sample
from trainer.batch.state import Position, RolloutBatch
from trainer.core.errors import CollectiveError
from trainer.runtime.distributed import ControlGroup
from trainer.runtime.monitor import Monitor


@dataclass(frozen=True)
class SyncWeights:
    optimizer_updates: int  # that the weights have had


@dataclass(frozen=True)
class Generate:
    """Asks for the batch of `step`. Beyond the run's last step, the reply has an empty batch."""

    step: int
    data_position: Position
    batch: RolloutBatch  # the rounds that have already been tried, without samples


@dataclass(frozen=True)
class Evaluate:
    step: int


@dataclass(frozen=True)
class Exit:
    error: CollectiveError | None  # with which the training ranks end


Command = SyncWeights | Generate | Evaluate | Exit


@dataclass
class Generated:
    """The reply to `Generate`. The samples follow separately, each to its owner."""

    batch: RolloutBatch
    data_position: Position
    phase_seconds: dict[str, float]
    memory_bytes: int
    records: list[dict[str, Any]] = field(default_factory=list)  # for `samples/`


@dataclass(frozen=True)
class Channel:
    """Both sides call each method at the same point. The first `trainers` ranks train, and the others generate."""

    all_ranks: ControlGroup
    trainers: int
    monitor: Monitor

    def command(self, command: Command | None = None) -> Any:
        """Return the command that the training ranks give."""
        return self.all_ranks.broadcast(command)

    def meet(self, phase: str, error: CollectiveError | None = None) -> CollectiveError | None:
        """Wait until both sides have finished their work, which `error` may have ended on this side.

        Return the error that has ended either side's work, if there is one. The generator ranks' error comes first.
        """
        with self.monitor.waiting(phase):
            if not self.all_ranks.any(error is not None)[0]:
                return None
            return self.reply(error) or self.all_ranks.broadcast(error)

    def reply(self, reply: Any = None) -> Any:
        """Return the reply of the first generator rank."""
        return self.all_ranks.broadcast(reply, self.trainers)

    def samples(self, send_lists: list[list[Sample]] | None = None) -> list[Sample]:
        """Send the generator ranks' lists, one to each rank, and return the samples that this rank has received."""
        received = self.all_ranks.exchange(send_lists or [[] for _ in range(self.all_ranks.size)])
        return sorted(received, key=lambda sample: sample.id)
