"""What each kind of mixer costs in memory and time. The rest of the plan knows mixers only through `Mixer`."""

from collections.abc import Callable
from typing import Any

from launcher.checks.plan.mixers.attention import AttentionMixer
from launcher.checks.plan.mixers.base import Mixer
from launcher.checks.plan.mixers.delta_net import DeltaNetMixer
from trainer.models.architecture import Attention, DeltaNet

__all__ = ["Mixer", "of"]

KINDS: dict[type, Callable[[Any], Mixer]] = {Attention: AttentionMixer, DeltaNet: DeltaNetMixer}


def of(shape: Attention | DeltaNet) -> Mixer:
    """Return the costs of a layer's mixer."""
    return KINDS[type(shape)](shape)
