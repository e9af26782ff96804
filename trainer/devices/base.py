"""What the rest of the trainer may ask of a device."""

import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from trainer.config import Config, Rollout
from trainer.models import Architecture


class Device(ABC):
    torch_device: torch.device
    dtype: torch.dtype
    description: str
    backend: str
    micro_batch_tokens: int
    on_host: bool = False  # its memory is the host's, so an offload changes a storage's owner and copies nothing

    @functools.cached_property
    def flops_per_second(self) -> float:
        """What MFU is a share of. Unless a device knows its rating, the best of a few large matrix products."""
        size, best = 512 if self.torch_device.type == "cpu" else 8192, 0.0
        matrix = torch.ones(size, size, dtype=self.dtype, device=self.torch_device)
        result = torch.empty_like(matrix)
        for _ in range(10):
            self.synchronize()
            started = time.perf_counter()
            torch.mm(matrix, matrix, out=result)
            self.synchronize()
            best = max(best, 2 * size**3 / (time.perf_counter() - started))
        return best

    def choose_kernels(self, model: Architecture, rollout: Rollout, first_problem: Callable[[str], str]) -> str:
        """Decide which kernels vLLM may use, before it is imported. Return a notice for the user, if there is one.

        All generating ranks call it together. `first_problem` returns the first of their texts that is not empty.
        """
        return ""

    def engine_limits(self, config: Config, replicas: int, length: int) -> dict[str, Any]:
        """Return vLLM's arguments that depend on the run's settings. `length` is that of the longest sequence."""
        return {}

    @abstractmethod
    def engine_options(
        self, model: Architecture, kv_bytes_per_sequence: int, sequences: int, utilization: float
    ) -> dict[str, Any]:
        """vLLM's arguments on this device."""

    @abstractmethod
    def host_buffer(self, like: torch.Tensor) -> torch.Tensor:
        """Host memory that `like` can be copied to and from at full speed."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for queued work."""

    @abstractmethod
    def release(self) -> None:
        """Return freed memory to the driver, so that the other engine can have it."""

    @abstractmethod
    def used_bytes(self) -> int:
        """The memory in use now, whichever allocator holds it."""
