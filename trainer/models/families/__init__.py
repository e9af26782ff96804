"""The model families, one module each.

A family's module has `ARCHITECTURES`, which maps each name that a config.json may list under `architectures` to the
function that describes such a model. If the published model needs remote code, it may also have `MODEL_TYPES` and
`TOKENIZERS`, which `remote_code.py` reads. Every module in this folder is found automatically.
"""

import importlib
import pkgutil
from typing import Any


def discover(table: str) -> dict[str, Any]:
    """Return the entries of all families in the table of this name."""
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {key: value for module in modules for key, value in getattr(module, table, {}).items()}
