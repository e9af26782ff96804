"""The stored configs of the shipped recipes' models, which let `plan` and `--tiny` work without a network."""

import contextlib
import functools
from pathlib import Path
from typing import Any

from launcher.checks import hub_cache
from launcher.config.settings import Training
from trainer import models
from trainer.config import Model
from trainer.core import files
from trainer.core.errors import UserError
from trainer.models import Architecture, hub


@functools.cache
def shipped() -> dict[str, dict[str, Any]]:
    """Return, for each hub id, the fields of config.json that determine the model's size and computation."""
    return files.read_json(Path(__file__).with_name("shapes.json"))


def config_of(settings: Training, section: str, *, dry: bool = False) -> dict[str, Any]:
    """Return the config.json of the model in config section `section`.

    A local or cached file comes first, then the stored copy, and last, unless `dry` is set, a download from the hub.
    """
    source: Model = hub_cache.models(settings)[section]
    key, known = f"{section}.path", source.path in shipped()
    if not hub.looks_like_id(source.path) and not (Path(source.path) / "config.json").is_file():
        raise UserError(f"{key}={source.path}: has no config.json; give a model's folder, or a hub id (OWNER/NAME)")
    with contextlib.suppress(*[hub.NotCachedError] * known):
        file = hub.fetch(source, key, hub_cache.for_submit(settings, dry=dry or known), ["config.json"]) / "config.json"
        if file.exists() or not known:
            return models.read_config(file, f"{key}={source.path}")
    return shipped()[source.path]


def architectures(settings: Training, *, dry: bool = False) -> tuple[Architecture, Architecture | None]:
    """Return the architectures of the model and of the teacher, which is None if the run has no teacher."""
    backend = settings.train.backend
    found = [
        models.of_config(config_of(settings, section, dry=dry), f"{section}.path={source.path}", backend, source.sees)
        for section, source in hub_cache.models(settings).items()
    ]
    return found[0], found[1] if found[1:] else None
