"""The model families, one module each.

A family's module has `ARCHITECTURES`, which maps each name that a config.json may list under `architectures` to the
function that describes such a model. Every module in this folder is found automatically.
"""

import importlib
import pkgutil
from collections.abc import Callable

from trainer.models.architecture import Architecture
from trainer.models.hub_config import HubConfig


def discover() -> dict[str, Callable[[HubConfig], Architecture]]:
    """Return the `ARCHITECTURES` of all families in one table."""
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {name: describe for module in modules for name, describe in module.ARCHITECTURES.items()}
