"""The teacher in distillation."""

import functools

from trainer.backends.base import Network
from trainer.backends.offload import Offloadable
from trainer.devices import Device


class Teacher:
    """A frozen network that gives top-k logits. Its weights stay in host memory while it is not in use."""

    def __init__(self, network: Network, top_k: int, vocabulary: int, device: Device) -> None:
        """`vocabulary` is the size of the student's, which may have less padding than the teacher's."""
        self.packs = network.packs
        self.top_k_logits = functools.partial(network.top_k_logits, count=top_k, vocabulary=vocabulary)
        self.weights = Offloadable([], device, constant=network.tensors())
        self.weights.offload()
