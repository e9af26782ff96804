"""The trainer and the engine take turns on one device."""

import contextlib
from collections.abc import Iterator

from trainer.colocation.transfer import Transfer, complete
from trainer.control.monitor import Monitor
from trainer.devices import Device
from trainer.policy.megatron import Policy
from trainer.rollout.engine import Engine


class Colocation:
    """Outside `generating` the trainer holds the device and the engine sleeps."""

    def __init__(self, policy: Policy, engine: Engine, transfer: Transfer, device: Device, monitor: Monitor) -> None:
        self._policy = policy
        self._engine = engine
        self._transfer = transfer
        self._device = device
        self._monitor = monitor
        self.used_bytes: dict[str, int] = {}  # by phase

    def measure(self, phase: str) -> None:
        """Call it where the phase holds most. torch keeps what it has freed, so this is near the phase's peak."""
        self.used_bytes[phase] = self._device.used_bytes()

    @contextlib.contextmanager
    def generating(self) -> Iterator[Engine]:
        """Only during the copy are both sets of weights on the device, and then nothing else is.

        An exception leaves the trainer's state on the host: it ends the process.
        """
        policy, engine, transfer = self._policy, self._engine, self._transfer
        with self._monitor.phase("handover"):
            policy.gradients.offload()
            policy.optimizer_state.offload()
            engine.wake("weights")
            engine.load(complete(transfer.stream(policy.holdings.read, self._monitor.beat), transfer.route.wanted))
            self.measure("handover")
            policy.weights.offload()
            engine.wake("kv_cache")
        yield engine
        self.measure("generate")
        with self._monitor.phase("handback"):
            engine.sleep()
            policy.weights.restore()
            policy.optimizer_state.restore()
            policy.gradients.restore()
            self.measure("handback")
