"""The settings of `plan` and of `parallelism=auto`, and the rule for which keys `auto` may choose."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveInt

from launcher import console
from launcher.config import paths
from launcher.config.overrides import Layer
from trainer.config import Rollout, Train
from trainer.core import yamlio
from trainer.core.errors import UserError
from trainer.core.schema import Section

# What `parallelism=auto` chooses. All of these are operational: they do not change what is learned.
KEYS = (
    *("train.tp", "train.pp", "train.cp", "train.ep"),
    *("train.micro_batch_tokens", "train.recompute", "train.optimizer_on_host"),
    *("rollout.tp", "rollout.ep", "rollout.gpu_memory_utilization"),
)
STAGE_KEYS = ("train.first_stage_layers", "train.last_stage_layers")
# What a shipped recipe gives up to `auto`: its layout, and the settings that were made for that layout.
RECIPE_KEYS = (*KEYS, *STAGE_KEYS, "train.dispatcher")
RECORD = ("chosen", "chosen_for_gpus", "layouts")

Changes = dict[str, Any]  # values by dotted key


class Plan(Section):
    """`plan.*`: what the estimates assume, and the record of what `parallelism=auto` has chosen."""

    response_tokens: PositiveInt | None = Field(
        None,
        description="The mean length of a response or an episode that the [time estimate](planning.md#assumptions) "
        "assumes. Default: half of the limit.",
    )
    prompt_tokens: PositiveInt | None = Field(
        None, description="The mean length of a prompt that it assumes. Default: a quarter of the limit."
    )
    rounds: float | None = Field(
        None,
        ge=1,
        description="With dynamic sampling, the mean number of rounds per step that it assumes. Default: as many as "
        "it takes if half of the prompts are discarded.",
    )
    image_share: float = Field(
        0,
        ge=0,
        le=1,
        description="The largest share of a micro-batch's tokens that stand for images. The "
        "[memory estimate](planning.md#the-memory-estimate) counts the vision encoder's activations for them.",
    )
    chosen: list[str] = Field([], description="Set by the launcher: the keys that were left to `parallelism=auto`.")
    chosen_for_gpus: PositiveInt | None = Field(
        None, description="Set by the launcher: the number of GPUs for which their values were chosen."
    )
    layouts: list[str] = Field([], description="Set by the launcher: with a range of GPUs, the values for each size.")


def default(key: str) -> Any:
    """Return the default of a key of `train` or `rollout`."""
    section, _, name = key.partition(".")
    return (Train if section == "train" else Rollout).model_fields[name].default


def as_arguments(changes: Mapping[str, Any]) -> list[str]:
    """Return the changes as `key=value` arguments for the command line."""
    return [f"{key}={'null' if value is None else str(value).lower()}" for key, value in changes.items()]


def is_stored(values: Layer) -> bool:
    """Return whether a layer is a run's config.yaml, which lists every key whether it was given or not."""
    return isinstance(cluster := values.get("cluster"), dict) and "lineage" in cluster


def release(layers: Sequence[tuple[Path, Layer]], stored: Iterable[Layer]) -> list[str] | None:
    """With `parallelism=auto`, remove from the layers the values that it replaces, and return the keys left to it.

    Without it, return None. The layers are in rising order of precedence, each with its folder. A value stays if the
    user has given it. Those of a shipped recipe, those that `auto` chose for an earlier run, and those that a later
    layer sets to null do not.
    """
    earlier = {id(values): _released_by(values) for values in stored}
    for _, values in layers:
        _remove_record(values, by_launcher=id(values) in earlier)
    switches = [(base, values["parallelism"]) for base, values in layers if "parallelism" in values]
    if not switches or switches[-1][1] != "auto":
        return None
    # A shipped recipe that itself asks for `auto` means the values that it has beside it.
    shipped = None if any(base == paths.shipped("recipes") for base, _ in switches) else paths.shipped("recipes")
    replaced: Changes = {}
    for base, values in layers:
        _take(values, earlier.get(id(values), ()))
        replaced |= _take(values, RECIPE_KEYS if base == shipped else ())
    free = []
    for key in KEYS:
        found = [_section(values, key)[_name(key)] for _, values in layers if _name(key) in _section(values, key)]
        if not found or found[-1] is None:
            free.append(key)
            for _, values in layers:
                _take(values, [key])
    if replaced:
        console.notice(f"parallelism=auto replaces the shipped recipe's {' '.join(as_arguments(replaced))}")
    return free


def explain(message: str, free: Iterable[str]) -> str:
    """Return the lines of an error, with the true cause for a setting that depends on a key that is left to `auto`."""
    lines = message.split("\n")
    for key in free:
        for number, line in enumerate(lines):
            given, _, problem = line.partition(": ")
            if f"unless {key} is above 1" in problem or problem.endswith(f"equal to {key}=1"):
                lines[number] = f"{given}: depends on {key}, which parallelism=auto would choose; give {key} too"
    return "\n".join(lines)


def _released_by(stored: Layer) -> list[str]:
    """Return the keys of an earlier run that its user did not give. Without `auto`, those are at their defaults."""
    if stored.get("parallelism") == "auto" and isinstance(chosen := _section(stored, "plan").get("chosen"), list):
        return [key for key in KEYS if key in chosen]
    return [key for key in KEYS if yamlio.infer(_section(stored, key).get(_name(key))) == default(key)]


def _remove_record(values: Layer, *, by_launcher: bool) -> None:
    filled = [f"plan.{name}" for name in RECORD if _section(values, "plan").get(name)]
    for key, value in _take(values, filled).items():
        if not by_launcher:
            raise UserError(f"{key}={value!s:.80}: is set by the launcher; remove it")


def _take(values: Layer, keys: Iterable[str]) -> Changes:
    """Remove the keys from a layer, and return those that it had."""
    return {key: _section(values, key).pop(_name(key)) for key in keys if _name(key) in _section(values, key)}


def _section(values: Layer, key: str) -> Layer:
    section = values.get(key.partition(".")[0])
    return section if isinstance(section, dict) else {}


def _name(key: str) -> str:
    return key.partition(".")[2]
