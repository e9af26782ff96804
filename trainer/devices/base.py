"""What the rest of the trainer may ask of a device."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from trainer.models import Architecture


class Device(ABC):
    torch_device: torch.device
    dtype: torch.dtype
    description: str
    backend: str
    micro_batch_tokens: int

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
