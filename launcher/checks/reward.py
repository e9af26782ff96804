"""Checks a run's reward before the run is queued."""

from launcher.config.settings import Training
from trainer import rewards


def check(settings: Training) -> None:
    """Check the reward's file and its keyword arguments."""
    rewards.check(settings.reward, settings.reward_kwargs)
