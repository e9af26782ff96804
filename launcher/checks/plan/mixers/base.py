"""What the estimates ask of every kind of mixer."""

from abc import ABC, abstractmethod

from launcher.checks.plan.micro_batch import MicroBatch, Part


class Mixer(ABC):
    """The costs of one layer's mixer. They are for one token and all heads, unless they take `tp` or a batch."""

    operators: int  # the kernels of a forward pass, with its norm
    traffic: int  # the numbers that its kernels read and write, beyond those of plain attention
    key_value: int  # the numbers that context-parallel ranks exchange

    @abstractmethod
    def parameters(self, hidden: int) -> int:
        """Return the parameters that a token is multiplied with."""

    @abstractmethod
    def flops(self, context: float) -> float:
        """Return the FLOPs of its own kernel in training and prefill, after `context` tokens."""

    def decode_flops(self, context: float) -> float:
        """Return the FLOPs of its own kernel in decoding."""
        return self.flops(context)

    @abstractmethod
    def cache_bytes(self, context: float, tp: int, itemsize: int) -> float:
        """Return the bytes of vLLM's cache that a sequence has on a rank while it is decoded."""

    @abstractmethod
    def decode_bytes(self, context: float, tp: int, itemsize: int) -> float:
        """Return the bytes of that cache which a rank reads and writes to decode a token."""

    @abstractmethod
    def engine_workspace(self, tp: int, tokens: int, longest: int) -> int:
        """Return the numbers that it needs on a rank of vLLM to prefill `tokens`, in sequences of up to `longest`."""

    @abstractmethod
    def activations(self, batch: MicroBatch) -> Part:
        """Return its bytes in the trainer."""
