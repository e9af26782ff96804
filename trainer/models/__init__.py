"""Describes a Hugging Face model from its config.json: its layers, its tensors, and Megatron's names for them.

Nothing in this package imports torch, so the launcher can check a model before the job is queued.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer.core.errors import UserError
from trainer.models import families, hub, remote_code
from trainer.models.architecture import Architecture
from trainer.models.families import generic
from trainer.models.hub_config import HubConfig

__all__ = ["Architecture", "describe"]

# By Hugging Face architecture name, the function that describes such a model.
FAMILIES: dict[str, Callable[[HubConfig], Architecture]] = families.discover("ARCHITECTURES")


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
        return remote_code.native_config(dict(json.loads(file.read_bytes())))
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
        raise UserError(f"{error}{_prospect_under_fsdp(config, name, error)}") from None


def _prospect_under_fsdp(config: HubConfig, name: Any, refusal: UserError) -> str:
    """Return the end of the message that refuses a model on Megatron, which says whether FSDP2 will run it."""
    will_not = ". train.backend=fsdp will not run it either"
    if not generic.takes(config, name):
        return f"{will_not}, because it is not a causal text model"
    if obstacle := generic.obstacle(config):
        return f"{will_not}, because {obstacle}"
    try:
        generic.describe(config, config.setting)
    except UserError as error:
        reason = str(error).removeprefix(f"{config.setting}: ").rpartition("; ")[0]
        return f"{will_not}, for the same reason" if str(error) == str(refusal) else f"{will_not}, because {reason}"
    if (kind := generic.model_type(config)) not in generic.model_types()["loadable"]:
        return (
            "; or set train.backend=fsdp, although only the job can tell whether that will run it: the locked "
            f"transformers does not know model_type={kind}, and remote code is not run, so the nodes need a newer one"
        )
    return "; or set train.backend=fsdp, which will run it" + " without its other modalities" * generic.wraps(config)
