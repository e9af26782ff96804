"""Checks a run's reward before the run is queued."""

import contextlib

from launcher import console
from launcher.checks import hub_cache, reward_imports
from launcher.config.settings import Training
from trainer import rewards
from trainer.core.errors import UserError
from trainer.data import template
from trainer.models import hub
from trainer.rewards import text


def check(settings: Training) -> None:
    """Check the reward's file, its keyword arguments and its imports."""
    rewards.check(settings.reward, settings.reward_kwargs)
    if location := rewards.locate(settings.reward):
        reward_imports.check(settings, location[0], f"reward={settings.reward}")
        _notice_removed_tokens(settings)


def _notice_removed_tokens(settings: Training) -> None:
    # The model's own checks report a tokenizer that cannot be read. If it is not cached yet, the job gives this notice.
    with contextlib.suppress(UserError, OSError, ValueError):
        cache = hub_cache.for_submit(settings, dry=True)
        folder = hub.fetch(settings.model, cache=cache, patterns=hub.TOKENIZER_FILES)
        if notice := text.notice(settings, template.special_tokens(folder)):
            console.notice(notice)
