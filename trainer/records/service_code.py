"""Finds the user's own scripts in a service's command."""

import os
import re
from pathlib import Path

from trainer.config.commands import SCRIPTS, scripts
from trainer.config.services import Service

PART = re.compile(r"""[^\s=;"']+""")  # of a word such as `--config=FILE`, or of a line for a shell
MODULE = re.compile(r"([A-Za-z_]\w*(?:\.\w+)*)(:[\w.()]+)?")  # as in `python -m judge` or `uvicorn judge:app`


def words(service: Service) -> list[str]:
    """Return the words of the command, and the parts of those such as `--config=FILE` or a line for a shell."""
    parts = (part for word in service.command for part in (word, *PART.findall(word)))
    return [part for part in dict.fromkeys(parts) if part]


def located(service: Service, word: str) -> Path:
    return Path(os.path.normpath(Path(service.folder, word)))


def outside(service: Service) -> dict[str, Path]:
    """Return the words that name a script outside the service's folder. In a container, they name the image's own."""
    named = (word for word in scripts(service.command) if word.startswith(("/", "../")))
    found = {} if service.container else {word: located(service, word) for word in named}
    return {word: path for word, path in found.items() if not path.is_relative_to(service.folder)}


def inside(service: Service) -> list[Path]:
    """Return the scripts and the Python modules that the command names, and that exist in the service's folder."""
    candidates = [located(service, word) for word in words(service) if word.endswith(SCRIPTS)]
    for module in filter(None, map(MODULE.fullmatch, words(service)[1:])):
        stem = module[1].replace(".", "/")
        candidates += [located(service, stem + ending) for ending in (".py", "/__main__.py", "/__init__.py")]
    return [path for path in candidates if path.is_relative_to(service.folder) and os.path.isfile(path)]  # noqa: PTH113
