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
    """Check each reward's file, its keyword arguments and its imports."""
    checked = []
    for view in settings.views:
        if (view.calls_reward or not view.origin.split) and (view.reward, view.reward_kwargs) not in checked:
            checked.append((view.reward, view.reward_kwargs))
            with view.origin.explaining():
                _check_source(view)
    _check_limits(settings, [spec for spec, _ in checked])


def _check_source(view: Training) -> None:
    rewards.check(view.reward, view.reward_kwargs)
    if location := rewards.locate(view.reward):
        reward_imports.check(view, location[0], f"reward={view.reward}")
        _notice_removed_tokens(view)
        signature = rewards.parsed_signature(view.reward)
        if signature and "messages" in signature.named - {*signature.required, *view.reward_kwargs}:
            notice = f"reward={view.reward}: gets the prompt as `messages` only if that parameter has no default"
            console.notice(view.origin.explain(notice))


def _check_limits(settings: Training, specs: list[str]) -> None:
    """Refuse a limit that applies to no reward. A function that its file does not define may be async."""
    given = settings.scoring.model_dump(exclude_defaults=True)
    own = [rewards.parsed_signature(spec) for spec in specs if rewards.locate(spec)]
    if "concurrency" in given and all(signature and not signature.is_async for signature in own):
        raise UserError(
            f"scoring.concurrency={given['concurrency']}: has no effect unless a reward is an `async def`; make it "
            "one, or set scoring.workers instead"
        )
    if "calls_per_minute" in given and not own:
        raise UserError(
            f"scoring.calls_per_minute={given['calls_per_minute']:g}: has no effect on a built-in reward; remove it"
        )
    plain = [
        spec for spec in specs if rewards.locate(spec) and (s := rewards.parsed_signature(spec)) and not s.is_async
    ]
    if "calls_per_minute" in given and 0 < len(plain) < len(own):
        console.notice(
            f"scoring.calls_per_minute limits only the async rewards of this run, and not {', '.join(plain)}"
        )


def _notice_removed_tokens(settings: Training) -> None:
    # The model's own checks report a tokenizer that cannot be read. If it is not cached yet, the job gives this notice.
    with contextlib.suppress(UserError, OSError, ValueError):
        cache = hub_cache.for_submit(settings, dry=True)
        folder = hub.fetch(settings.model, cache=cache, patterns=hub.TOKENIZER_FILES)
        if notice := text.notice(settings, template.special_tokens(folder)):
            console.notice(settings.origin.explain(notice))
