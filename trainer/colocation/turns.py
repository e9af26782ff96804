"""The trainer and the engine take turns on one device."""

import contextlib
from collections.abc import Iterable, Iterator

from torch import Tensor

from trainer.control.monitor import Monitor
from trainer.errors import MismatchError
from trainer.policy.megatron import Policy
from trainer.rollout.engine import Engine


class Colocation:
    """Outside `generating` the trainer holds the device and the engine sleeps."""

    def __init__(self, policy: Policy, engine: Engine, monitor: Monitor) -> None:
        self._policy = policy
        self._engine = engine
        self._monitor = monitor

    @contextlib.contextmanager
    def generating(self) -> Iterator[Engine]:
        """Only during the copy are both sets of weights on the device, and then nothing else is.

        An exception leaves the trainer's state on the host: it ends the process.
        """
        policy, engine = self._policy, self._engine
        with self._monitor.phase("handover"):
            policy.gradients.offload()
            policy.optimizer_state.offload()
            engine.wake("weights")
            engine.load(complete(policy.named_weights(), policy.architecture.tensors))
            policy.weights.offload()
            engine.wake("kv_cache")
        yield engine
        with self._monitor.phase("handback"):
            engine.sleep()
            policy.weights.restore()
            policy.optimizer_state.restore()
            policy.gradients.restore()


def complete(
    tensors: Iterable[tuple[str, Tensor]], expected: dict[str, tuple[int, ...]]
) -> Iterator[tuple[str, Tensor]]:
    """Pass tensors on, and insist on each expected one exactly once: vLLM does not miss a part of a fused parameter."""
    missing = dict(expected)
    for name, tensor in tensors:
        if missing.pop(name, None) != tuple(tensor.shape):
            raise MismatchError(
                f"the trainer gave an unknown, repeated or misshapen tensor: {name} {tuple(tensor.shape)}"
            )
        yield name, tensor
    if missing:
        raise MismatchError(f"the trainer left out {len(missing)} tensor(s): {', '.join(list(missing)[:5])}")
