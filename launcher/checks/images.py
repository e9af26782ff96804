"""Decides before the queue whether a run uses a vision tower that its model can do without."""

import contextlib

from launcher.config.settings import NO_DATA, Training
from trainer.core.errors import UserError
from trainer.data import open_sources
from trainer.models import Architecture, hub
from trainer.records.inputs import NONE, Inputs


def with_vision(settings: Training, model: Architecture, cache: hub.Cache, inputs: Inputs = NONE) -> Training:
    """Return the settings with `model.vision=always` if the model's tower is optional and a row has images.

    Rows that cannot be read count as text here, because their own check reports them.
    """
    if model.tower or not model.optional_tower:
        return settings
    for split in settings.splits:
        if getattr(settings.data, split) == NO_DATA:
            continue
        with contextlib.suppress(UserError):
            rows = open_sources(settings, split, cache=cache, keep=not cache.only, pinned=inputs.data_files(settings))
            if rows.first_with_images:
                return settings.changed({"model.vision": "always"})
    return settings
