"""The export at the end of a run, from the weights that the ranks hold."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from trainer.colocation.transfer import Transfer, complete
from trainer.config import Config
from trainer.control.world import World
from trainer.devices import Device
from trainer.export.writer import Writer
from trainer.models.pieces import Box
from trainer.models.weights import Weight
from trainer.policy.base import Policy
from trainer.pretrained import Pretrained


@dataclass(frozen=True)
class Writers:
    """The one rank that wants each tensor, by name."""

    ranks: dict[str, int]

    def place(self, weight: Weight) -> int:
        return self.ranks[weight.name]

    def share(self, weight: Weight, rank: int) -> Box | None:
        return weight.box if self.place(weight) == rank else None


class Exporter(Writer):
    """All ranks call it together."""

    def __init__(
        self, config: Config, base: Pretrained, policy: Policy, device: Device, world: World, beat: Callable[[], None]
    ) -> None:
        super().__init__(config, base, device.dtype, world, beat)
        self._policy, self._device = policy, device

    def _stream(self, weights: Sequence[Weight], writer: Callable[[str], int]) -> Iterator[tuple[str, Tensor]]:
        writers = Writers({weight.name: writer(weight.name) for weight in weights})
        transfer = Transfer(weights, self._policy.source, writers, self._device, self.config.rollout.bucket_mib)
        return complete(transfer.stream(self._policy.read, self.beat), transfer.route.wanted)
