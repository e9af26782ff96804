"""Adapts the settings of an earlier run, which list every key, to the changes that a fork or a resume makes."""

import json
from typing import Any

from pydantic import BaseModel

from launcher import console
from launcher.config.overrides import Layer
from trainer.config import AlgorithmConfig, Config
from trainer.config.algorithm import preset
from trainer.core import schema, yamlio

# The settings under `algorithm` whose meaning depends on another one.
BELONGING = {
    "loss": (
        *("clip", "clip_high", "dual_clip", "cispo_cap", "sapo_tau_pos", "sapo_tau_neg", "dppo_threshold"),
        *("loss_kwargs", "keep_reference"),
    ),
    "advantage": ("advantage_kwargs", "baseline", "divide_by_std"),
}


def adapt(earlier: Layer, changes: Layer, run: str) -> None:
    """Remove from `earlier` what belongs to a loss, an advantage function or a task that is replaced, and say so.

    A dependency on other jobs is removed too.
    """
    if isinstance(earlier.get("algorithm"), dict) and isinstance(changes.get("algorithm"), dict):
        _adapt_algorithm(earlier["algorithm"], changes["algorithm"], run)
    cluster = earlier.get("cluster")
    options = cluster.get("sbatch") if isinstance(cluster, dict) else None
    dependency = options.pop("dependency", None) if isinstance(options, dict) else None
    if dependency and "cluster.sbatch.dependency" not in schema.flatten(changes):
        console.notice(f"cluster.sbatch.dependency={dependency} is not used, as it was for the first job of {run}")
    if changes.keys() & {"environment", "agent"}:
        _adapt_task(earlier, changes, run)


def _adapt_algorithm(earlier: Layer, changes: Layer, run: str) -> None:
    defaults = AlgorithmConfig().model_dump() | preset(earlier)
    for choice, keys in BELONGING.items():
        before, after = (str(each.get(choice) or defaults[choice]) for each in (earlier, earlier | changes))
        if before.rpartition(":")[2].lower() == after.rpartition(":")[2].lower():
            continue
        for key in keys:
            if (value := yamlio.infer(earlier.pop(key, None))) not in (None, defaults[key]) and key not in changes:
                console.notice(f"algorithm.{key}={value} of {run} is not used, because algorithm.{choice} has changed")


def _adapt_task(earlier: Layer, changes: Layer, run: str) -> None:
    before, after = (str(each.get("environment") or each.get("agent") or "") for each in (earlier, changes))
    if before.rpartition(":")[2] != after.rpartition(":")[2] and earlier.pop("environment_kwargs", None):
        console.notice(f"the environment_kwargs of {run} are not used, because they belong to {before}")
    if after and not before and "reward" not in changes:
        reward = earlier.pop("reward", "math")
        for key in ("reward_kwargs", "reward_special_tokens"):
            earlier.pop(key, None)
        (earlier.get("scoring") or {}).pop("workers", None)
        if schema.flatten(earlier).get("algorithm.name") != "sft":
            task = "agent" if changes.get("agent") else "environment"
            console.notice(f"the reward of {run} is not added to the {task}'s; to add it, set reward={reward}")


def explain(message: str, changes: Layer, run: str) -> str:
    """Return the lines of an error, with the remedy for each unused setting that the user has not given."""
    given, lines = schema.flatten(changes), []
    for line in message.split("\n"):
        key = line.partition("=")[0]
        if "has no effect" in line and key not in given and (default := _default(key)) is not None:
            line = f"{line.rpartition('; ')[0]}; it comes from {run}, so add {key}={default}"
        elif "has no effect with algorithm.name=" in line and "algorithm.name" not in given:
            line += f", or set algorithm.name, which comes from {run}"
        lines.append(line)
    return "\n".join(lines)


def _default(key: str) -> str | None:
    """Return a setting's default as it is written on the command line, or None if the key has no fixed one."""
    *sections, name = key.split(".")
    section: Any = Config
    for part in sections:
        section = section.model_fields[part].annotation if part in section.model_fields else None
        if not (isinstance(section, type) and issubclass(section, BaseModel)):
            return None
    field = section.model_fields.get(name)
    if not field or field.is_required() or field.default_factory or sections == ["algorithm"]:  # that has presets
        return None
    return field.default if isinstance(field.default, str) else json.dumps(field.default)
