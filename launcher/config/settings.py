"""Composes a recipe, a profile and the command line into the settings of one run."""

import contextlib
import copy
import functools
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveFloat

from launcher import console
from launcher.config import duration, inherited, overrides, paths, planning, profile_files, shell
from launcher.config.gate_syntax import Gate
from launcher.config.overrides import Layer
from launcher.config.planning import Changes, Plan
from launcher.config.profiles import Profile
from launcher.config.size_range import Size, SizeRange
from trainer.config import AlgorithmConfig, Base, Config, Text
from trainer.config.algorithm import preset
from trainer.core import schema, secrets, yamlio
from trainer.core.errors import UserError
from trainer.core.schema import Section, optional_section
from trainer.settings import absolute, anchor, check_length

DEFAULT_RECIPE = "quickstart"
NO_DATA = "/no-data"  # stands for `data.train` where a command needs none
PROFILE_DEFAULTS = ("time", "runs_dir")  # the settings for which a profile can give the default


class Retry(Section):
    """How often a run is retried. A new checkpoint resets the counts."""

    crashes: NonNegativeInt = Field(2, description="Retries after crashes and hangs.")
    time_limits: NonNegativeInt = Field(
        3, description="Retries after time limits that were reached without a new checkpoint."
    )
    preemptions: NonNegativeInt = Field(
        10, description="Retries after preemptions, requeues and node failures without a new checkpoint."
    )


def _gate(text: str) -> str:
    Gate.parse(text)
    return text


def _one_or_more(value: Any) -> Any:
    return [value] if isinstance(value, str) else [] if value is None else value


class Resources(Base):
    """The settings that training runs and commands share."""

    gpus: Size | None = Field(
        None,
        description="The total number of GPUs, with one rank each, or a [range](queue.md#an-elastic-size) such as "
        "`16..64`. Those of [services](services.md#gpus) are added. Default: one node, or one rank on `local`.",
    )
    nodes: Size | None = Field(None, description="The number of full nodes, or a range, instead of `gpus`.")
    # It is not stored with the settings, so that nothing which starts from them inherits it.
    after: Text | None = Field(
        None,
        exclude=True,
        description="Start only when [this run](queue.md#chains) has completed and passed its gates.",
    )
    time: Annotated[str, AfterValidator(duration.checked)] | None = Field(
        None,
        description="The time limit of each attempt, in any of Slurm's formats. Default: the profile's, or else "
        "the partition's.",
    )
    max_gpu_hours: PositiveFloat | None = Field(
        None, le=1e9, description="A [budget](usage.md#a-budget) for all attempts. The run saves and stops before it."
    )
    retry: Retry = optional_section(Retry)
    gates: Annotated[list[Annotated[str, AfterValidator(_gate)]], BeforeValidator(_one_or_more)] = Field(
        [], description="[Conditions](recipes-and-suites.md#gates) on the metrics, which are checked when the run ends."
    )
    cluster: Profile

    @property
    def elastic(self) -> bool:
        """Whether the size is a range."""
        return isinstance(self.gpus, SizeRange) or isinstance(self.nodes, SizeRange)

    @property
    def service_gpus(self) -> int:
        """The GPUs of each node that services take, and that so have no rank."""
        return sum(service.gpus for service in getattr(self, "services", {}).values())

    @property
    def ranks_per_node(self) -> int | None:
        """The ranks that fill a node, if the profile says how many GPUs it has."""
        return self.cluster.gpus_per_node and max(self.cluster.gpus_per_node - self.service_gpus, 1)

    def value(self, key: str) -> Any:
        """Return the value of a dotted key."""
        return functools.reduce(getattr, key.split("."), self)

    def changed(self, changes: Changes) -> Self:
        """Return a copy with other values for keys such as `gpus` or `train.tp`. It is not validated."""
        sections: dict[str, Changes] = {"": {}}
        for key, value in changes.items():
            section, _, name = key.rpartition(".")
            sections.setdefault(section, {})[name] = value
        update = {name: getattr(self, name).model_copy(update=values) for name, values in sections.items() if name}
        return self.model_copy(update=sections[""] | update)


class Training(Resources, Config):
    """The settings of a run of the trainer."""

    parallelism: Literal["manual", "auto"] = Field(
        "manual",
        description="`auto` [chooses](planning.md#choosing-the-layout) the parallel sizes, the micro-batch, "
        "recomputation and vLLM's share of memory, except for those that you give. `manual` uses their defaults.",
    )
    plan: Plan = optional_section(Plan)


class Command(Resources):
    """The settings of a run of the user's own command."""

    command: list[str] = Field(min_length=1)
    workdir: Text


Settings = Training | Command


def compose(
    given: Layer,
    command: Sequence[str] = (),
    start: Path | None = None,
    suite: Sequence[tuple[Path, Layer]] = (),
    *,
    needs_data: bool = True,
) -> Settings:
    """Return the validated settings of one run.

    `given` is the command line. `start` is an earlier run's config.yaml, which takes the place of a recipe except for
    its name. `suite` holds a suite's layers, each with the folder that its paths are relative to. Only the command line
    overrides them. With `parallelism=auto`, the keys that are left to it have their defaults, and `plan.chosen` lists
    them.
    """
    given, here = copy.deepcopy(given), Path.cwd()
    suite = copy.deepcopy(suite)
    earlier_run = start.parent.name if start and "recipe" not in given else None
    requested = functools.reduce(overrides.merge, [*(values for _, values in suite), given])
    if "recipe" in given:
        files = overrides.chain("recipes", "recipe", given.pop("recipe"), here)
    elif start:
        files = [(start, {key: value for key, value in yamlio.load_file(start).items() if key != "name"})]
        inherited.adapt(files[0][1], requested, start.parent.name)
    elif command:
        files = []
    else:
        files = overrides.chain("recipes", "recipe", DEFAULT_RECIPE, here)
        _adapt_default_recipe(files[-1][1], given)

    recipes, above = [(path.parent, values) for path, values in files], [*suite, (here, given)]
    stored = [values for _, values in recipes if planning.is_stored(values)]
    stored_profiles = [values["cluster"] for values in stored]
    cluster = _choose_profile(recipes + above)
    for values in stored if all(cluster is not each for each in stored_profiles) else ():
        if values.get("time") is None:  # the earlier run had no limit of its own, so that of the new profile applies
            values.pop("time", None)
    blocks = [(base, block) for base, values in recipes for block in _blocks(values.pop("per_cluster", None), cluster)]
    free = planning.release([*recipes, *blocks, *above], stored)
    evaluates = schema.flatten(given).get("eval.only") == "true"
    label = Path(command[0]).name if command else "eval" if evaluates else "fork" if start else files[-1][0].stem
    merged: Layer = {"name": fresh_name(label)}
    for base, values in [*recipes, *blocks, *above]:
        if values is given:
            _change_services(merged, given)
        own = anchor(values, base)
        check_length(own)
        if isinstance(own.get("workdir"), str):
            own["workdir"] = absolute(own["workdir"], base)
        if isinstance(own.get("after"), str) and "/" in own["after"]:
            own["after"] = absolute(own["after"], base)
        if not isinstance(changes := own.pop("cluster", None) or {}, dict):
            raise UserError(
                f"cluster={changes!s:.80}: in this position, `cluster` can only hold a profile's keys, such as "
                "`partition`"
            )
        cluster = profile_files.overlay(cluster, profile_files.anchor(changes, base))
        merged = _overlay(_without_replaced(merged, changes, own), own)
    cluster = shell.completed(cluster)
    merged = _defaults_of(cluster, merged, here) | merged
    if command:
        merged["command"] = list(command)
    elif free is not None and isinstance(merged.setdefault("plan", {}), dict):
        merged["plan"]["chosen"] = free
    if evaluates and isinstance(data := merged.get("data"), dict) and "eval" in data:
        data.setdefault("train", data["eval"])  # required, and never read
    if not needs_data and "command" not in merged and isinstance(merged.setdefault("data", {}), dict):
        merged["data"].setdefault("train", NO_DATA)
    if evaluates and "gates" not in given and merged.pop("gates", None):
        console.notice("an evaluation does not take the gates of a training run; to give it gates, set gates=")
    try:
        return _validate(merged | {"cluster": cluster}, bool(command))
    except UserError as error:
        message = planning.explain(str(error), free or ())
        raise UserError(inherited.explain(message, requested, earlier_run) if earlier_run else message) from None


def load(path: Path) -> Settings:
    """Read the settings from a run's config.yaml."""
    return _validate(yamlio.load_file(path), False)


def dump(settings: Settings, *, defaults: bool = True) -> str:
    """Return the settings as YAML. With `defaults=False`, only the keys that were set are written."""
    return yamlio.dump(settings.model_dump(mode="json", exclude_unset=not defaults))


def _choose_profile(stack: list[tuple[Path, Layer]]) -> Layer:
    """Return the profile of the last layer that names one or holds a complete one.

    The choice is removed from each layer, which keeps only its changes to the profile.
    """
    chosen: tuple[Any, Path] = ("local", Path.cwd())
    complete = None
    for base, values in stack:
        cluster = values.get("cluster", {})
        if isinstance(cluster, dict) and "lineage" in cluster:
            if not isinstance(names := cluster["lineage"], list) or not all(isinstance(name, str) for name in names):
                raise UserError(f"cluster.lineage={names!s:.80}: is set by the launcher; remove it")
            complete = values.pop("cluster")
        elif not isinstance(cluster, dict):
            chosen, complete = (values.pop("cluster"), base), None
        elif "extends" in cluster:
            values["cluster"] = {key: value for key, value in cluster.items() if key != "extends"}
            chosen, complete = (cluster["extends"], base), None
    return complete or profile_files.read(*chosen)


def _blocks(per_cluster: Any, cluster: Layer) -> list[Layer]:
    """Return the `per_cluster` blocks for this profile and for those that it extends."""
    per_cluster = per_cluster or {}
    if not isinstance(per_cluster, dict) or not all(isinstance(block or {}, dict) for block in per_cluster.values()):
        raise UserError(f"per_cluster={per_cluster!s:.80}: must map each profile's name to its settings")
    known = [*paths.names("clusters"), *cluster["lineage"]]
    for name in per_cluster.keys() - known:
        console.notice(f"per_cluster.{name}: is not used, as there is no such profile. {schema.suggest(name, known)}")
    for name, block in per_cluster.items():  # report a typo now, even in a block that is not used
        _check_keys(overrides.nest(block or {}), f"per_cluster.{name}")
    return [overrides.nest(per_cluster[name] or {}) for name in cluster["lineage"] if name in per_cluster]


def _check_keys(values: Layer, where: str) -> None:
    try:
        schema.validate(Training, values)
    except UserError as error:
        for line in str(error).split("\n"):
            if ": unknown key; " in line:
                raise UserError(f"{where}.{line}") from None


def _without_replaced(lower: Layer, changes: Layer, own: Layer) -> Layer:
    """Return the lower layers' values without the `time` or `runs_dir` that this layer sets under `cluster`."""
    for key in PROFILE_DEFAULTS:
        if changes.get(key) and key in own:
            console.notice(f"cluster.{key}={changes[key]} is not used, because {key} is given too")
    return {key: value for key, value in lower.items() if key not in PROFILE_DEFAULTS or key not in changes}


def _defaults_of(cluster: Layer, given: Layer, here: Path) -> Layer:
    """Return the `runs_dir` and `time` of a run that gives none. A wrong value is reported with the profile's."""
    defaults: Layer = {"runs_dir": str(here / "runs")}
    if "runs_dir" not in given and isinstance(folder := cluster.get("runs_dir"), str):
        defaults["runs_dir"] = absolute(shell.expanded(folder, "cluster.runs_dir", "runs_dir"), here)
    with contextlib.suppress(ValueError):
        defaults["time"] = duration.checked(str(cluster.get("time")))
    return defaults


def _change_services(lower: Layer, given: Layer) -> None:
    """Prepare for the command line, where `services=null` removes all, and a new command keeps the recipe's folder."""
    if "services" in given and given["services"] is None:
        lower.pop("services", None)
    known = schema.flatten(lower)
    for name, service in services.items() if isinstance(services := given.get("services"), dict) else ():
        if isinstance(service, dict) and service.get("command") and (folder := known.get(f"services.{name}.folder")):
            service.setdefault("folder", folder)


def _overlay(low: Layer, high: Layer) -> Layer:
    if isinstance(below := low.get("services"), dict) and isinstance(ours := high.get("services"), dict):
        removed = {name for name in below if name in ours and ours[name] is None}  # as in `services.judge=null`
        low, high = (
            each | {"services": {name: value for name, value in each["services"].items() if name not in removed}}
            for each in (low, high)
        )
    if high.keys() & {"gpus", "nodes"}:  # either key replaces both
        low = {key: value for key, value in low.items() if key not in ("gpus", "nodes")}
    ours, below = high.get("train"), low.get("train")
    if isinstance(ours, dict) and isinstance(below, dict) and (ours.get("epochs") or ours.get("steps")):  # likewise
        low = low | {"train": {key: value for key, value in below.items() if key not in ("epochs", "steps")}}
    for name in ("model", "teacher"):  # a revision belongs to its path
        ours, below = high.get(name), low.get(name)
        if (
            isinstance(ours, dict)
            and isinstance(below, dict)
            and ours.get("path", below.get("path")) != below.get("path")
        ):
            low = low | {name: {key: value for key, value in below.items() if key != "revision"}}
    if "version" in low and isinstance(high.get("algorithm"), dict) and isinstance(below := low.get("algorithm"), dict):
        low = low | {"algorithm": _without_presets(below, high["algorithm"])}
    sections = {key.partition(".")[0] for key in schema.keys(Training) if "." in key}
    return overrides.merge(low, {key: value for key, value in high.items() if value is not None or key not in sections})


def _without_presets(stored: Layer, changes: Layer) -> Layer:
    """Return a run's `algorithm` section without the defaults that must not override those of another name or loss."""
    choice: Layer = {key: stored[key] for key in ("name", "loss") if key in stored}
    before, after = preset(choice), preset(choice | changes)
    defaults = AlgorithmConfig().model_dump() | before
    dropped = [key for key in before | after if before != after and yamlio.infer(stored.get(key)) == defaults[key]]
    return {key: value for key, value in stored.items() if key not in dropped}


def _validate(values: Layer, from_line: bool) -> Settings:
    secrets.learn(values)
    if "command" not in values:
        return schema.validate(Training, values)
    for key in (Training.model_fields.keys() | {"from"}) - Command.model_fields.keys():
        if key in values:
            name, value = next(iter(schema.flatten({key: values[key]}).items()), (key, ""))
            where = "after `--`" if from_line else "in `command`"
            raise UserError(
                f"{name}={value}: is a training setting, which the command {where} would not use; remove it"
            )
    return schema.validate(Command, {"workdir": str(Path.cwd())} | values)


def fresh_name(label: str) -> str:
    """Return a unique run name that begins with `label`."""
    safe = "".join(letter if letter.isalnum() or letter in "_-" else "-" for letter in label).strip("-")[:40]
    return f"{safe or 'run'}-{time.strftime('%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def _adapt_default_recipe(recipe: Layer, given: Layer) -> None:
    """Adapt the default recipe to the user's own task, and name the values that still come from it.

    Its sizes suit only its own task, so they must not silently limit another.
    """
    given_keys = schema.flatten(given)
    if given_keys.get("algorithm.name") == "sft":
        del recipe["rollout"], recipe["algorithm"]["samples_per_prompt"]
    if "eval.only" in given_keys and given_keys.keys() & {"data.eval", "data.train"}:
        for section in recipe.keys() - {"model", "data"}:
            del recipe[section]
    elif given_keys.keys() & {"data.train", "environment", "tools", "agent"}:
        if "data.train" in given_keys:
            recipe.pop("eval", None)  # the user's data comes with no evaluation set
        if kept := [f"{key}={value}" for key, value in schema.flatten(recipe).items() if key not in given_keys]:
            console.notice(
                f"no recipe= was given, so these values come from recipe={DEFAULT_RECIPE}, which is sized for a short "
                f"CPU demo: {' '.join(kept)}; to start from the defaults for GPUs instead, add recipe=grpo"
            )
