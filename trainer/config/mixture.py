"""Gives each source of a mixture its own view of the settings.

A view is a `Config` like that of a run on this source alone. So whatever reads, checks or copies a run's one reward,
template or environment does so for a source too.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from trainer.config.entries import GYM, Entry
from trainer.core.errors import UserError
from trainer.core.schema import flatten

if TYPE_CHECKING:
    from trainer.config import Config

NO_REWARD = "none"  # the value of `reward` when only the environment gives rewards
GYM_REWARD = "reasoning_gym"
GYM_TEMPLATE = "{{ prompt }}\n\nPut your final answer between <answer> and </answer>."
_SECTIONS = {
    "": "reward reward_kwargs reward_special_tokens environment environment_kwargs tools agent",
    "data.": "prompt_column answer_column response_column prompt_template system_prompt chat_template_kwargs "
    "drop_repeats max_prompt_tokens max_tokens",
    "rollout.": "max_new_tokens max_turns max_episode_tokens",
}
# For each key of an entry, the run's setting that it replaces.
SETTINGS = {name: section + name for section, names in _SECTIONS.items() for name in names.split()}


@dataclass(frozen=True)
class Origin:
    """Which source a view is for. The default stands for the run's own settings."""

    split: str = ""
    name: str = ""  # empty for a plain list of paths
    weight: float = 1.0
    owners: Mapping[str, str] = field(default_factory=dict)  # for each replaced setting, the key of its entry

    @property
    def key(self) -> str:
        """The source's key in the settings, such as `data.train.math`, or an empty string if it has no name."""
        return self.name and f"data.{self.split}.{self.name}"

    def explain(self, message: str) -> str:
        """Return a message about the view's settings with the keys that the user has written, or naming the source."""
        return "\n".join(map(self._explain, message.split("\n"))) if self.name else message

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Have a UserError from the block name this source."""
        try:
            yield
        except UserError as error:
            error.args = (self.explain(str(error)),)
            raise

    def _explain(self, line: str) -> str:
        for name, setting in SETTINGS.items():
            # An undotted setting is also an ordinary word, so it is replaced only where it begins the line.
            pattern = rf"\b{re.escape(setting)}\b" if "." in setting else rf"^{setting}(?=[=.:])"
            line = re.sub(pattern, f"{self.owners[setting]}.{name}", line) if setting in self.owners else line
        line = re.sub(rf"^data\.{self.split}(?=[=:])", self.key, line).replace(f"{self.key}=", f"{self.key}.path=", 1)
        return line if re.match(rf"data\.(train|eval)\.{self.name}[.:]", line) else f"{self.key}: {line}"


def views[C: Config](config: C, split: str) -> list[C]:
    """Return a view for each source of a split. A plain list of paths is one source."""
    trained = {entry.name: entry for entry in config.data.entries("train")}
    if not (entries := config.data.entries(split)):
        return [_view(config, split, config.data.specs(split), {}, Origin(split))] if config.data.specs(split) else []
    found = []
    for entry in entries:
        key = f"data.{split}.{entry.name}"
        layers = [(key, _of_generator())] * entry.is_generated
        if split == "eval" and entry.name in trained:
            layers.append((f"data.train.{entry.name}", _replaced(trained[entry.name])))
        layers.append((key, _replaced(entry)))
        values = {setting: value for _, layer in layers for setting, value in layer.items()}
        if split == "eval" and entry.max_new_tokens:
            values["eval.max_new_tokens"] = None
        owners = {setting: owner for owner, layer in layers for setting in layer}
        found.append(_view(config, split, entry.specs, values, Origin(split, entry.name, entry.weight or 1.0, owners)))
    return found


def _replaced(entry: Entry) -> dict[str, Any]:
    """Return the settings that an entry replaces. Keyword arguments go with the code that they are for."""
    values = {setting: value for name, setting in SETTINGS.items() if (value := getattr(entry, name)) is not None}
    for task in ("environment", "agent"):
        if values.get(task) == "none":
            values[task] = None
        elif values.get(task):
            values.setdefault("reward", NO_REWARD)
    for code in ("reward", "environment"):
        values = {f"{code}_kwargs": {}} | values if code in values else values
    return values | {"data.system_prompt": None} if entry.system_prompt == "" else values


def _of_generator() -> dict[str, Any]:
    values = {"reward": GYM_REWARD, "reward_kwargs": {}, "data.prompt_template": GYM_TEMPLATE}
    return values | dict.fromkeys(f"data.{part}_column" for part in ("prompt", "answer", "response"))


def _view[C: Config](config: C, split: str, specs: list[str], values: Mapping[str, Any], origin: Origin) -> C:
    # Which split of a hub data set is evaluated depends on what is trained on.
    data = {"data.train": config.data.specs("train"), "data.eval": None} | {f"data.{split}": specs}
    sections: dict[str, dict[str, Any]] = {"": {}}
    for key, value in {**values, **data}.items():
        section, _, name = key.rpartition(".")
        sections.setdefault(section, {})[name] = value
    own = sections.pop("")
    view = config.model_copy(update=own | {k: getattr(config, k).model_copy(update=v) for k, v in sections.items()})
    view._origin = origin
    return view


def identity(config: "Config") -> dict[str, Any]:
    """Return the settings of the training sources that affect what is learned. Their rows are compared by content."""
    values: dict[str, Any] = {}
    for entry in config.data.entries("train"):
        own = entry.model_dump(mode="json", exclude={"path", "name"}, exclude_none=True)
        own = {name: "{}" if value == {} else value for name, value in own.items()} | {"weight": entry.weight or 1.0}
        values |= flatten(own, f"data.train.{entry.name}.")
    return values


def check(config: "Config") -> None:
    """Raise ValueError for a source that could earn no reward, or whose limits do not fit together."""
    for view in config.views:
        if problem := _problem(view):
            raise ValueError(view.origin.explain(problem))


def _problem(view: "Config") -> str | None:
    origin, tokens = view.origin, view.algorithm.overlong_tokens or 0
    if view.agent and (other := "environment" if view.environment else "tools" if view.tools else None):
        return f"{other}: cannot be used beside `agent`, which runs its own tools and its own loop; remove one of them"
    if view.agent and view.rollout.partial and origin.split != "eval":
        return (
            "rollout.partial=true: an agent's calls would have to wait through whole updates, and its client would "
            "give up; remove it, or write the task as an `environment`"
        )
    if view.reward == NO_REWARD and not view.runs_task and (view.scores or not origin.split):
        return f"reward={NO_REWARD}: needs an environment or an agent to give the rewards; name a reward function"
    if view.reward == GYM_REWARD and not all(spec.startswith(GYM) for spec in view.data.specs(origin.split or "train")):
        return f"reward={GYM_REWARD}: scores only the rows of a source `reasoning-gym:NAME`; name another reward"
    if origin.split != "eval" and tokens > (limit := view.response_tokens("train")):
        key = "max_episode_tokens" if view.multi_turn else "max_new_tokens"
        return f"algorithm.overlong_tokens={tokens}: is above rollout.{key}={limit}; lower it"
    return None
