"""The frozen model that a student learns from. Between its turns it waits in host memory."""

import functools

from trainer.backends.base import Network
from trainer.backends.offload import Offloadable
from trainer.devices import Device


class Teacher:
    def __init__(self, network: Network, top_k: int, vocabulary: int, device: Device) -> None:
        """`vocabulary` is the student's, which may have less padding."""
        self.packs = network.packs
        self.top_k_logits = functools.partial(network.top_k_logits, count=top_k, vocabulary=vocabulary)
        self.weights = Offloadable([], device, constant=network.tensors())
        self.weights.offload()
