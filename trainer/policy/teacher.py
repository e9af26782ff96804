"""The frozen model that a student learns from. Between its turns it waits in host memory."""

import functools
from collections.abc import Callable, Sequence

from torch import Tensor

from trainer.batch import PackedBatch
from trainer.config import Config
from trainer.devices import Device
from trainer.parallel import TrainLayout
from trainer.policy import head
from trainer.policy.network import Network
from trainer.policy.offload import Movable
from trainer.pretrained import Pretrained


class Teacher(Network):
    def __init__(
        self,
        config: Config,
        base: Pretrained,
        vocabulary: int,
        layout: TrainLayout,
        device: Device,
        beat: Callable[[], None],
    ) -> None:
        """`vocabulary` is the student's, which may have less padding."""
        super().__init__(config, base, [], layout, device, beat)
        self._readout = functools.partial(
            head.likeliest, count=config.teacher.top_k, temperature=self._temperature, vocabulary=vocabulary
        )
        self.weights = Movable([], device, constant=(parameter.data for parameter in self.holdings.pieces))
        self.weights.offload()

    def likeliest(self, batches: Sequence[PackedBatch]) -> list[Tensor]:
        """For each batch, [targets, 2, k]: tokens and their logits."""

        def finish(rows: Tensor, _: PackedBatch) -> tuple[Tensor, Tensor]:
            return rows.sum(), rows.unflatten(1, (2, -1)).cpu()

        return self._schedule(self._model, batches, self._readout, finish, False)
