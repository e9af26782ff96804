"""Reads a profile's files, and merges their values before they are validated."""

import copy
from pathlib import Path
from typing import Any

from launcher.config import overrides
from launcher.config.profiles import VARIABLE, as_list, slurm_options
from trainer.core.errors import UserError
from trainer.settings import absolute

MAPPINGS = ("sbatch", "srun", "env", "container", "rates")


def anchor(values: Any, base: Path) -> Any:
    """Return `values` with its relative paths resolved against `base`.

    A bare word is left alone, because it is a command or an image in a registry.
    """
    if not isinstance(values, dict):
        return values
    values = copy.deepcopy(values)
    container = values.get("container")
    if isinstance(values.get("template"), str):
        values["template"] = absolute(values["template"], base)
    if isinstance(values.get("python"), str) and "/" in values["python"]:
        values["python"] = absolute(values["python"], base)
    if isinstance(runs_dir := values.get("runs_dir"), str) and runs_dir and not VARIABLE.match(runs_dir):
        values["runs_dir"] = absolute(runs_dir, base)
    if isinstance(container, dict) and isinstance(image := container.get("image"), str) and not VARIABLE.match(image):
        is_file = image.startswith((".", "~")) or (image.endswith((".sqsh", ".sif", ".toml")) and "://" not in image)
        container["image"] = absolute(image, base) if is_file else image
    if isinstance(container, dict) and isinstance(mounts := as_list(container.get("mounts")), list) and mounts:
        container["mounts"] = [_anchor_mount(mount, base) if isinstance(mount, str) else mount for mount in mounts]
    return values


def _anchor_mount(mount: str, base: Path) -> str:
    source, colon, rest = mount.partition(":")
    return mount if VARIABLE.match(source) else absolute(source, base) + colon + rest


def read(spec: Any, base: Path) -> overrides.Layer:
    """Return a profile's values, merged with those of every profile that it extends."""
    files = overrides.chain("clusters", "cluster", spec, base)
    values: overrides.Layer = {}
    for path, own in files:
        values = overlay(values, anchor(own, path.parent))
    return values | {"lineage": list(dict.fromkeys(path.stem for path, _ in files))}


def overlay(low: overrides.Layer, high: overrides.Layer) -> overrides.Layer:
    """Return the profile values `low` overridden by `high`."""
    high = {key: value for key, value in high.items() if value is not None or key not in MAPPINGS}
    for key in high.keys() & {"sbatch", "srun"}:
        try:
            high[key] = slurm_options(high[key])
        except ValueError as error:
            raise UserError(str(error)) from None
    return overrides.merge(low, high)
