"""With `rollout.gpus`, each device is the engine's or the trainer's for good, and weights cross between them."""

from typing import TYPE_CHECKING

from trainer.backends.base import Policy
from trainer.devices import Device
from trainer.runtime.monitor import Monitor
from trainer.weights.transfer import Transfer, complete

if TYPE_CHECKING:
    from trainer.rollout.vllm.engine import VllmEngine


class Apart:
    """Stands where `Colocation` would. A rank has either a policy or an engine."""

    def __init__(
        self, policy: Policy | None, engine: "VllmEngine | None", transfer: Transfer, device: Device, monitor: Monitor
    ) -> None:
        self._policy, self._engine, self._transfer = policy, engine, transfer
        self._device, self._monitor = device, monitor
        self._version: int | None = None
        self.used_bytes: dict[str, int] = {}

    def hand_over(self, version: int) -> None:
        """All ranks of both sides call it together. Nothing is done if the engine has that version."""
        if version == self._version:
            return
        self._monitor.rejoin()
        with self._monitor.phase("handover"):
            stream = self._transfer.stream(
                self._policy.read_for_engine if self._policy else None, self._monitor.heartbeat
            )
            tensors = complete(stream, self._transfer.route.wanted)
            if not self._engine:
                next(tensors, None)  # a trainer wants none, so this sends them all
            elif self._version is None:
                self._engine.wake("weights")
                self._engine.load(tensors)
                self._engine.wake("kv_cache")
            else:
                self._engine.load(tensors)
            self.measure("handover")
        self._version = version

    def measure(self, phase: str) -> None:
        self.used_bytes[phase] = self._device.used_bytes()

    def to_engine(self) -> "VllmEngine":
        assert self._engine
        return self._engine

    def to_trainer(self) -> None:
        pass
