"""Describes a Hugging Face model from its config.json: its layers, its tensors, and Megatron's names for them.

Nothing in this package imports torch, so the launcher can check a model before the job is queued.
"""

import json
from pathlib import Path
from typing import Any

from trainer.core.errors import UserError
from trainer.models import families, hub
from trainer.models.architecture import Architecture
from trainer.models.families import generic
from trainer.models.hub_config import HubConfig

__all__ = ["Architecture", "describe"]

FAMILIES = families.discover()  # by Hugging Face architecture name, the function that describes such a model


def describe(
    config_file: Path, source: str, key: str = "model.path", backend: str = "megatron", images: bool = False
) -> Architecture:
    """Return the architecture in a config.json file.

    `source` is the value of the setting `key`, by which the user named the model. Both appear in error messages.
    With `images`, the architecture includes an optional vision tower.
    """
    return of_config(read_config(config_file, f"{key}={source}"), f"{key}={source}", backend, images)


def read_config(file: Path, setting: str) -> dict[str, Any]:
    """Return the content of a config.json. `setting`, such as `model.path=NAME`, begins the error message."""
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{setting}: has no readable config.json ({error}); give the folder of a model") from None


def of_config(values: dict[str, Any], setting: str, backend: str = "megatron", images: bool = False) -> Architecture:
    """Return the architecture that a config.json describes. Under FSDP2, the model need not have a family."""
    try:
        return _described(HubConfig(values, setting, images), setting, backend)
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise UserError(f"{setting}: its config.json has a malformed field ({error}); fix that field") from None


def _described(config: HubConfig, setting: str, backend: str) -> Architecture:
    name = (config.values.get("architectures") or [config.values.get("model_type")])[0]
    if config.get("transformers_weights", hub.WEIGHTS) not in (hub.WEIGHTS, hub.INDEX):
        raise config.refuse("transformers_weights", config["transformers_weights"], hub.WEIGHTS)
    try:
        if name not in FAMILIES:
            raise UserError(
                f"{setting}: its architecture {name} has no Megatron mapping; use one of {', '.join(FAMILIES)}"
            )
        model = FAMILIES[name](config)
        return model.without_expert_adapters() if backend == "fsdp" else model
    except UserError as error:
        if config.images and name in FAMILIES:  # only a family can describe a tower
            raise
        if backend == "fsdp":
            return generic.describe(config, setting)
        if generic.takes(config, name) and not generic.obstacle(config):
            raise UserError(f"{error}; or set train.backend=fsdp") from None
        raise
