"""The files that a run reads from outside its directory."""

import os
from pathlib import Path

from launcher.checks import hub_cache
from launcher.config.settings import Training
from trainer import rewards
from trainer.data import cache_folder, sources, used_splits


def paths(settings: Training) -> list[Path]:
    """Return the existing paths that the ranks read, other than the run directory."""
    location = rewards.locate(settings.reward)
    named = [settings.data.chat_template, cache_folder(settings), location and location[0].parent]
    named += [source.path for source in hub_cache.models(settings).values()]
    for split in used_splits(settings):
        for spec in filter(os.path.isabs, sources.specs(settings.data, split)):
            named += [spec, *{file.parent for file in sources.local(spec, split) if str(file) != spec}]
    if hub_cache.environment(settings) and hub_cache.in_job(settings) == hub_cache.on_login_node(settings):
        named.append(hub_cache.in_job(settings))
    return [Path(path) for path in named if path and Path(path).is_absolute() and os.path.exists(path)]  # noqa: PTH110
