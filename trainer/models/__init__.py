"""Model families: a Hugging Face config and its tensors, in Megatron's terms. Imports no torch."""

import json
from pathlib import Path
from typing import Any

from trainer.core.errors import UserError
from trainer.models import families
from trainer.models.architecture import Architecture
from trainer.models.families import generic
from trainer.models.hub_config import HubConfig

__all__ = ["Architecture", "describe"]

FAMILIES = families.discover()  # by Hugging Face architecture name, the function that describes such a model


def describe(config_file: Path, source: str, key: str = "model.path", backend: str = "megatron") -> Architecture:
    """Read a model's config.json. `source` is how the user named the model, in the setting `key`."""
    return of_config(read_config(config_file, f"{key}={source}"), f"{key}={source}", backend)


def read_config(file: Path, setting: str) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{setting}: has no readable config.json ({error}); give a model's folder") from None


def of_config(values: dict[str, Any], setting: str, backend: str = "megatron") -> Architecture:
    try:
        return _described(HubConfig(values, setting), setting, backend)
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise UserError(f"{setting}: its config.json has a malformed field ({error}); mend it") from None


def _described(config: HubConfig, setting: str, backend: str) -> Architecture:
    name = (config.values.get("architectures") or [config.values.get("model_type")])[0]
    try:
        if name not in FAMILIES:
            raise UserError(
                f"{setting}: its architecture {name} has no Megatron mapping, as {', '.join(FAMILIES)} have"
            )
        return FAMILIES[name](config)
    except UserError as error:
        if backend == "fsdp":
            return generic.describe(config, setting)
        raise (UserError(f"{error}; or set train.backend=fsdp") if generic.takes(config, name) else error) from None
