"""Loads a run's settings from a file, and makes the paths in them absolute."""

import copy
import glob
import os
import re
from pathlib import Path
from typing import Any

from trainer.config import BUILTIN, Config, commands
from trainer.config.entries import GYM, is_entry
from trainer.config.types import as_agent, as_list
from trainer.core import schema, secrets, yamlio
from trainer.core.errors import UserError
from trainer.data import hosted, template
from trainer.models import hub

# The keys that the launcher adds to a run's config.yaml, and that are not part of `Config`.
LAUNCHER_KEYS = ("gpus", "nodes", "time", "max_gpu_hours", "retry", "gates", "cluster", "parallelism", "plan", "after")
CODE = ("reward", "environment", "tools", "agent")  # a source of a mixture can have its own
ALGORITHM_CODE = ("algorithm.loss", "algorithm.advantage")
DATA = ("data.train", "data.eval")
PATHS = ("runs_dir", *CODE, *ALGORITHM_CODE, "model.path", "teacher.path", *DATA, "data.chat_template")
MODEL_OF_RUN = re.compile(r"[^/]+@(last|best|\d+)")  # the launcher finds the run by its name


def absolute(path: str, base: Path) -> str:
    """Return `path` as an absolute path, taken relative to `base` and with `~` expanded."""
    return os.path.abspath(base / os.path.expanduser(path))  # noqa: PTH100, PTH111 - keeps symbolic links as written


def anchor(values: dict[str, Any], base: Path) -> dict[str, Any]:
    """Return a copy of `values` with its paths made absolute from `base`. Hub ids and built-ins are unchanged."""
    values = copy.deepcopy(values)
    for key in PATHS:
        name, _, leaf = key.rpartition(".")
        section = values.get(name) if name else values
        if isinstance(section, dict) and (value := section.get(leaf)):
            section[leaf] = _all_anchored(key, value, base)
    for service in services.values() if isinstance(services := values.get("services"), dict) else ():
        if isinstance(service, dict):
            _anchor_service(service, base)
    return values


def _anchor_service(service: dict[str, Any], base: Path) -> None:
    if service.get("command") and not service.get("folder"):
        service["folder"] = "."
    for key in ("folder", "python", "container"):
        value = service.get(key)
        if isinstance(value, str) and value and "://" not in value and (key != "python" or "/" in value):
            service[key] = absolute(value, base)


def _all_anchored(key: str, value: Any, base: Path) -> Any:
    value = as_list(value) if key == "tools" and value else value  # before a folder's name can add a comma
    if key == "agent":
        try:
            value = as_agent(value)
        except ValueError:  # validation reports it, as it was written
            return value
    if key == "agent" and isinstance(value, list):
        return [absolute(word, base) if _names_file(value, place) else word for place, word in enumerate(value)]
    if isinstance(value, list):
        return [_anchored(key, item, base) for item in value]
    if key in DATA and isinstance(value, dict) and not is_entry(value):  # changes to sources, by their names
        return {name: _anchored(key, item, base) if isinstance(item, dict) else item for name, item in value.items()}
    return _anchored(key, value, base)


def _names_file(words: list[Any], place: int) -> bool:
    """Return whether a word of an agent's command is a script, or a program that is not looked up on PATH."""
    return commands.is_script(words, place) or (not place and isinstance(words[0], str) and "/" in words[0])


def _anchored(key: str, value: Any, base: Path) -> Any:
    if key in DATA and isinstance(value, dict):  # a source of a mixture
        keys = {"path": key} | {name: name for name in CODE}
        return value | {name: _all_anchored(keys[name], value[name], base) for name in keys.keys() & value.keys()}
    if not isinstance(value, str) or not value:
        return value
    path = absolute(value, base)
    if key.endswith(".path") and MODEL_OF_RUN.fullmatch(value) and not os.path.exists(path):  # noqa: PTH110
        return value
    if key in CODE + ALGORITHM_CODE:
        return path if re.search(r"\.(py|ya?ml)", value, re.IGNORECASE) else value
    # os.path.exists returns False, instead of raising, if the name is too long.
    if key == "runs_dir" or os.path.exists(path):  # noqa: PTH110
        return path
    if key in DATA:
        if value.startswith((BUILTIN, GYM)) or hosted.Spec.parse(value):
            return value
        return absolute(value, Path(glob.escape(str(base)))) if glob.has_magic(value) else path
    on_hub = template.repository(value) if key == "data.chat_template" else hub.looks_like_id(value)
    return value if on_hub else path


def check_length(values: dict[str, Any]) -> None:
    """Refuse one file or command line with two lengths. A run's config.yaml records the steps that its epochs take."""
    train = values.get("train")
    if isinstance(train, dict) and train.get("epochs") and train.get("steps") and "version" not in values:
        raise UserError(
            f"train.epochs={train['epochs']}: train.steps={train['steps']} gives the run's length too; remove one"
        )


def load(path: Path) -> tuple[Config, str]:
    """Return the settings in a file, and the kind of device that they ask for (`auto`, `cuda` or `cpu`)."""
    values = anchor(yamlio.load_file(path), path.parent)
    secrets.learn([values, os.environ])
    for key in ("extends", "per_cluster"):
        if key in values:
            raise UserError(
                f"{path}: only the launcher can resolve `{key}`; pass a run's config.yaml, or a recipe without it"
            )
    if values.get("parallelism", "manual") != "manual" and "plan.chosen_for_gpus" not in schema.flatten(values):
        raise UserError(
            f"{path}: parallelism={values['parallelism']}: only the launcher chooses a layout; pass a run's "
            "config.yaml, or replace this key with the settings that `plan` prints"
        )
    check_length(values)
    _apply_layout(values, os.environ.get("WORLD_SIZE", "1"))
    cluster = values.get("cluster")
    device = cluster.get("device", "auto") if isinstance(cluster, dict) else "auto"
    return schema.validate(Config, {key: value for key, value in values.items() if key not in LAUNCHER_KEYS}), device


def _apply_layout(values: dict[str, Any], gpus: str) -> None:
    """Use the values that `parallelism=auto` has chosen for this attempt's size, if the run has a range of sizes."""
    for line in schema.flatten(values).get("plan.layouts") or ():
        chosen = dict(word.split("=") for word in line.split())
        if chosen.pop("gpus") == gpus:
            for key, value in chosen.items():
                section, _, name = key.partition(".")
                values.setdefault(section, {})[name] = None if value == "null" else value
