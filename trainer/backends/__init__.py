"""The training back ends. These functions build the one that `train.backend` names.

Select the device before calling any of them.
"""

from collections.abc import Callable
from typing import Any

from trainer.backends.base import Policy
from trainer.backends.ops.interface import PLAIN, Ops
from trainer.backends.teacher import Teacher
from trainer.config import Config
from trainer.devices import Device
from trainer.models.parallel import TrainLayout
from trainer.weights.pretrained import Pretrained
from trainer.weights.route import Source


def _classes(config: Config) -> tuple[Any, Any]:
    if config.train.backend == "fsdp":
        from trainer.backends.fsdp.policy import FsdpNetwork, FsdpPolicy

        return FsdpNetwork, FsdpPolicy
    from trainer.backends.megatron.policy import MegatronNetwork, MegatronPolicy

    return MegatronNetwork, MegatronPolicy


def policy(
    config: Config,
    base: Pretrained,
    layout: TrainLayout,
    device: Device,
    heartbeat: Callable[[], None],
    ops: Ops = PLAIN,
) -> Policy:
    """Build this rank's part of the policy, and load its weights. `ops` comes from `kernels.choose`. Collective."""
    return _classes(config)[1](config, base, layout, device, heartbeat, ops)


def teacher(
    config: Config,
    base: Pretrained,
    vocabulary: int,
    ranks: int,
    device: Device,
    heartbeat: Callable[[], None],
    ops: Ops = PLAIN,
) -> Teacher:
    """Build this rank's part of the teacher, and offload it. `vocabulary` is the student's. Collective."""
    layout = TrainLayout.of_teacher(config, base.architecture, ranks)
    return Teacher(
        _classes(config)[0](config, base, [], layout, device, heartbeat, ops=ops),
        config.teacher.top_k,
        vocabulary,
        device,
    )


def source(config: Config, base: Pretrained, layout: TrainLayout, device: Device) -> Source:
    """Return what the policy's `source` would be, for a rank that only generates and so has no policy."""
    if config.train.backend != "fsdp":
        return layout
    from trainer.backends.fsdp.network import plan

    return plan(base, layout, device.dtype)[1]
