"""Finds recipes, profiles, suites and templates, both the shipped ones and the user's own."""

import os
from pathlib import Path

from trainer import settings
from trainer.core.errors import UserError
from trainer.core.schema import suggest

SUFFIXES = (".yaml", ".yml")


def shipped(kind: str) -> Path:
    """Return the shipped folder `clusters`, `recipes`, `suites` or `templates`.

    It is inside the package in an installation, and beside it in a checkout.
    """
    package = Path(__file__).parents[1]
    return package / kind if (package / kind).is_dir() else package.parent / kind


def _home(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default) / "slurm-rl"


def config_home() -> Path:
    return _home("XDG_CONFIG_HOME", ".config")


def state_home() -> Path:
    return _home("XDG_STATE_HOME", ".local/state")


def _folders(kind: str) -> list[Path]:
    return [config_home() / kind, shipped(kind)]


def names(kind: str) -> list[str]:
    """Return the names of all files of this kind, shipped or the user's own."""
    paths = (path for folder in _folders(kind) for path in folder.glob("*") if path.suffix in SUFFIXES)
    return sorted({path.stem for path in paths})


def find(kind: str, key: str, spec: str, base: Path, referrer: Path | None = None) -> Path:
    """Return the file that `spec` names, where `spec` is a name or a path relative to `base`.

    `referrer` is the file that holds `spec`. It never finds itself, so a site's `gb200` can extend the shipped one.
    """
    path = Path(settings.absolute(spec, base))
    if "/" in spec or path.suffix in (*SUFFIXES, ".json"):
        if not os.path.exists(path):  # noqa: PTH110 - false, and no error, for a name that is too long
            raise UserError(f"{key}={spec}: there is no file {path}; check the path")
        return path
    folders = ([base] if referrer else []) + _folders(kind)
    for candidate in [*(folder / (spec + suffix) for folder in folders for suffix in SUFFIXES), path]:
        if os.path.isfile(candidate) and not (referrer and candidate.samefile(referrer)):  # noqa: PTH113
            return candidate
    known = names(kind)
    remedy = suggest(spec, known) or f"choose one of {', '.join(known)}, or give a file"
    raise UserError(f"{key}={spec}: is not among the shipped {kind} or those in {config_home() / kind}; {remedy}")
