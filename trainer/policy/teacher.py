"""The frozen model that a student learns from. Between its turns it waits in host memory."""

import functools

from trainer.devices import Device
from trainer.policy.base import Network
from trainer.policy.offload import Movable


class Teacher:
    def __init__(self, network: Network, top_k: int, vocabulary: int, device: Device) -> None:
        """`vocabulary` is the student's, which may have less padding."""
        self.packs = network.packs
        self.likeliest = functools.partial(network.likeliest, count=top_k, vocabulary=vocabulary)
        self.weights = Movable([], device, constant=network.tensors())
        self.weights.offload()
