"""Reads a run's settings from a file, with paths made absolute."""

import copy
import os
from pathlib import Path
from typing import Any

from trainer import rewards, schema, yamlio
from trainer.config import BUILTIN, Config
from trainer.errors import UserError
from trainer.models import hub

# What the launcher adds to a run's config.yaml.
LAUNCHER_KEYS = ("gpus", "nodes", "time", "retry", "cluster")


def absolute(path: str, base: Path) -> str:
    return os.path.abspath(base / os.path.expanduser(path))  # noqa: PTH100, PTH111 - keeps symbolic links as written


def anchor(values: dict[str, Any], base: Path) -> dict[str, Any]:
    """`values` with the paths in it taken relative to `base`."""
    values = copy.deepcopy(values)
    places = [(values, "runs_dir"), (values, "reward"), (values.get("model"), "path")]
    for section, key in [*places, (values.get("data"), "train"), (values.get("data"), "eval")]:
        if not isinstance(section, dict) or not isinstance(value := section.get(key), str) or not value:
            continue
        if key == "reward":
            keep = value in rewards.BUILT_IN or ".py" not in value
        elif key == "path":
            keep = hub.looks_like_id(value) and not (base / value).exists()
        else:
            keep = value.startswith(BUILTIN)
        section[key] = value if keep else absolute(value, base)
    return values


def load(path: Path) -> tuple[Config, str]:
    """The settings, and the kind of device that they ask for."""
    values = anchor(yamlio.load_file(path), path.parent)
    for key in ("extends", "per_cluster"):
        if key in values:
            raise UserError(f"{path}: `{key}` is resolved by the launcher; pass a run's config.yaml, or a plain recipe")
    cluster = values.get("cluster")
    device = cluster.get("device", "auto") if isinstance(cluster, dict) else "auto"
    return schema.validate(Config, {key: value for key, value in values.items() if key not in LAUNCHER_KEYS}), device
