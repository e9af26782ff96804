"""The trainer, the engine and a teacher take turns on one device."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainer.backends.base import Policy
from trainer.backends.teacher import Teacher
from trainer.devices import Device
from trainer.runtime.monitor import Monitor
from trainer.weights.transfer import Transfer, complete

if TYPE_CHECKING:
    from trainer.rollout.vllm.engine import VllmEngine


class Colocation:
    """The device stays with whoever asked last, at first the trainer. Meanwhile the others' tensors are void."""

    def __init__(
        self,
        policy: Policy,
        engine: "tuple[VllmEngine, Transfer] | None",
        teacher: Teacher | None,
        device: Device,
        monitor: Monitor,
    ) -> None:
        self._policy, self._teacher, self._device, self._monitor = policy, teacher, device, monitor
        self._engine: VllmEngine | None = engine[0] if engine else None
        self._transfer: Transfer | None = engine[1] if engine else None
        self._holder = "trainer"
        self.used_bytes: dict[str, int] = {}  # by phase

    def measure(self, phase: str) -> None:
        """Call it where the phase holds most. torch keeps what it has freed, so this is near the phase's peak."""
        self.used_bytes[phase] = self._device.used_bytes()

    def to_engine(self) -> "VllmEngine":
        """Only during the copy are both sets of weights on the device, and then nothing else is."""
        policy, engine, transfer = self._policy, self._engine, self._transfer
        assert engine and transfer
        if self._holder != "engine":
            self.to_trainer()
            with self._monitor.phase("handover"):
                policy.gradients.offload()
                policy.optimizer_state.offload()
                engine.wake("weights")
                stream = transfer.stream(policy.read_for_engine, self._monitor.heartbeat)
                engine.load(complete(stream, transfer.route.wanted))
                self.measure("handover")
                policy.weights.offload()
                engine.wake("kv_cache")
            self._holder = "engine"
        return engine

    def to_teacher(self) -> Teacher:
        assert self._teacher
        with self._monitor.phase("handover"):
            self._vacate()
            self._teacher.weights.restore()
        self._holder = "teacher"
        return self._teacher

    def to_trainer(self) -> None:
        policy = self._policy
        if self._holder != "trainer":
            with self._monitor.phase("handback"):
                self._vacate()
                for part in (policy.weights, policy.optimizer_state, policy.gradients):
                    part.restore()
                self.measure("handback")
            self._holder = "trainer"

    @contextlib.contextmanager
    def generating(self) -> "Iterator[VllmEngine]":
        yield self.to_engine()
        self.to_trainer()

    def _vacate(self) -> None:
        if self._engine and self._holder == "engine":
            self.measure("generate")
            self._engine.sleep()
        elif self._teacher and self._holder == "teacher":
            self.measure("teach")
            self._teacher.weights.offload()
        else:
            for part in (self._policy.gradients, self._policy.optimizer_state, self._policy.weights):
                part.offload()
