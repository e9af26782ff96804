"""The export at the end of a run, from the weights that the ranks hold."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from trainer.backends.base import Policy
from trainer.config import Config
from trainer.devices import Device
from trainer.export.writer import Writer
from trainer.models.slices import TensorSlice
from trainer.models.weights import Weight
from trainer.runtime.distributed import ControlGroup
from trainer.weights.pretrained import Pretrained
from trainer.weights.transfer import Transfer, complete


@dataclass(frozen=True)
class Writers:
    """A transfer's destination, in which each tensor goes to the one rank that writes it."""

    ranks: dict[str, int]

    def location(self, weight: Weight) -> int:
        return self.ranks[weight.name]

    def shares(self, weight: Weight, rank: int) -> list[TensorSlice]:
        return [weight.region] if self.location(weight) == rank else []


class Exporter(Writer):
    """A writer that gathers the weights from the live policy. Its methods are collective."""

    def __init__(
        self,
        config: Config,
        base: Pretrained,
        policy: Policy,
        device: Device,
        world: ControlGroup,
        heartbeat: Callable[[], None],
    ) -> None:
        super().__init__(config, base, device.dtype, world, heartbeat)
        self._policy, self._device = policy, device

    def _stream(self, weights: Sequence[Weight], writer: Callable[[str], int]) -> Iterator[tuple[str, Tensor]]:
        writers = Writers({weight.name: writer(weight.name) for weight in weights})
        transfer = Transfer(weights, self._policy.source, writers, self._device, self.config.rollout.bucket_mib)
        return complete(transfer.stream(self._policy.read, self.heartbeat), transfer.route.wanted)
