"""Builds what `train.backend` names. Select the device before calling anything here."""

from collections.abc import Callable
from typing import Any

from trainer.colocation.route import Source
from trainer.config import Config
from trainer.devices import Device
from trainer.parallel import TrainLayout
from trainer.policy.base import Policy
from trainer.policy.teacher import Teacher
from trainer.pretrained import Pretrained


def _classes(config: Config) -> tuple[Any, Any]:
    if config.train.backend == "fsdp":
        from trainer.fsdp.policy import FsdpNetwork, FsdpPolicy

        return FsdpNetwork, FsdpPolicy
    from trainer.policy.megatron import MegatronNetwork, MegatronPolicy

    return MegatronNetwork, MegatronPolicy


def policy(config: Config, base: Pretrained, layout: TrainLayout, device: Device, beat: Callable[[], None]) -> Policy:
    return _classes(config)[1](config, base, layout, device, beat)


def teacher(
    config: Config, base: Pretrained, vocabulary: int, ranks: int, device: Device, beat: Callable[[], None]
) -> Teacher:
    layout = TrainLayout.of_teacher(config, base.architecture, ranks)
    return Teacher(
        _classes(config)[0](config, base, [], layout, device, beat), config.teacher.top_k, vocabulary, device
    )


def source(config: Config, base: Pretrained, layout: TrainLayout, device: Device) -> Source:
    """A policy's `source`, for a rank that has no policy."""
    if config.train.backend != "fsdp":
        return layout
    from trainer.fsdp.network import plan

    return plan(base, layout, device.dtype)[1]
