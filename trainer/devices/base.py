"""The interface between the trainer and a device."""

import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from trainer.config import Config, Rollout
from trainer.models import Architecture
from trainer.models.architecture import Attention
from trainer.models.footprint import Footprint


class Segments(NamedTuple):
    """The packed sequences of one call of causal attention. The queries of each are the last of its keys."""

    query_offsets: torch.Tensor
    key_offsets: torch.Tensor
    longest: int
    scale: float
    window: int | None  # the number of keys that a query sees, including its own


@dataclass(frozen=True)
class FlashKernel:
    """An implementation of flash attention, on tensors of [tokens, heads, size]."""

    # Takes queries, keys, values and `Segments`. Returns the output, and the log-sum-exp as [heads, tokens].
    forward: Callable[..., tuple[torch.Tensor, torch.Tensor]]
    # Takes the output's gradient, the three inputs, those two results and `Segments`. Returns the inputs' gradients.
    backward: Callable[..., tuple[torch.Tensor, torch.Tensor, torch.Tensor]]
    takes_narrow_values: bool  # whether values may be narrower than keys


class Device(ABC):
    """This rank's GPU, or the CPU."""

    torch_device: torch.device
    dtype: torch.dtype
    description: str
    backend: str
    micro_batch_tokens: int
    on_host: bool = False  # its memory is host memory, so an offload only changes a storage's owner
    fuses: bool = False  # it can run the trainer's fused kernels
    load_flash: Callable[[], FlashKernel] | None = None  # imports a flash attention that is faster than torch's
    overlaps_collectives: bool = False  # a collective can run beside the computation

    @functools.cached_property
    def flops_per_second(self) -> float:
        """The peak rate, which is the denominator of MFU.

        Unless the device knows its rated speed, this is the best of a few large matrix multiplications.
        """
        size, best = 512 if self.torch_device.type == "cpu" else 8192, 0.0
        matrix = torch.ones(size, size, dtype=self.dtype, device=self.torch_device)
        for _ in range(10):
            self.synchronize()
            started = time.perf_counter()
            torch.mm(matrix, matrix)
            self.synchronize()
            best = max(best, 2 * size**3 / (time.perf_counter() - started))
        return best

    def choose_kernels(self, model: Architecture, rollout: Rollout, first_problem: Callable[[str], str]) -> str:
        """Decide which kernels vLLM may use, before it is imported. Return a notice for the user, or an empty string.

        Collective over the generating ranks. `first_problem` takes a text from each rank, and returns the first that is
        not empty.
        """
        return ""

    def flash_suits(self, attention: Attention) -> bool:
        """Return whether the kernel of `load_flash` can compute this kind of attention."""
        return True

    def engine_limits(
        self, config: Config, replicas: int, length: int, footprint: Footprint | None = None
    ) -> dict[str, Any]:
        """Return vLLM's arguments that depend on the run's settings. `length` is the longest sequence's length."""
        return {}

    @abstractmethod
    def engine_options(
        self, model: Architecture, kv_bytes_per_sequence: int, sequences: int, utilization: float
    ) -> dict[str, Any]:
        """Return the arguments that vLLM needs on this device."""

    @abstractmethod
    def host_buffer(self, like: torch.Tensor) -> torch.Tensor:
        """Return a host tensor that `like` can be copied to and from at full speed."""

    def staged(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a host tensor's values in memory from which they can be uploaded without blocking the host."""
        return tensor

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until the work queued on the device is done."""

    @abstractmethod
    def release(self) -> None:
        """Return freed memory to the driver, so that the other engine can use it."""

    @abstractmethod
    def used_bytes(self) -> int:
        """Return the memory in use now, by all allocators together."""
