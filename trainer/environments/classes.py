"""Adapts the class that `environment` names: a text game, also in Gymnasium's or skyrl-gym's shape, or TRL's."""

import copy
import inspect
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trainer import rewards
from trainer.data.messages import Message
from trainer.environments import calls, results
from trainer.environments.protocol import StepResult
from trainer.environments.specs import CONSTRUCTOR_ARGUMENTS, NOT_TOOLS, Target
from trainer.environments.tools import FunctionTool
from trainer.rewards import Score

STEP_RESULTS = (
    "(observation, reward, done), Gymnasium's (observation, reward, terminated, truncated, info), or skyrl-gym's dict "
    "of `observations`, `reward` and `done`"
)


class Settings(dict[str, Any]):
    """skyrl-gym's `env_config`, whose entries can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"environment_kwargs has no `{name}`")
        return Settings(self[name]) if isinstance(self[name], dict) else self[name]


class EnvironmentClass:
    """The user's class, checked. An episode's process calls `construct`, and then plays with that instance."""

    def __init__(self, target: Target, kind: Any, folder: Path, kwargs: dict[str, Any], rewarded: bool) -> None:
        """`rewarded` is whether the run has its rewards from elsewhere, or needs none."""
        if not isinstance(kind, type):
            raise target.error("is not a class; name a class, or give a function in `tools`")
        self._target, self._kind, self._kwargs, self.folder = target, kind, kwargs, folder
        self.takes_text, self.replay = self._has("step"), bool(getattr(kind, "replay", True))
        self.starts_with = "init" if self.takes_text and self._has("init") and not self._has("reset") else "reset"
        names = [] if self.takes_text else [name for name in dir(kind) if self._is_tool(name)]
        self.tools = [FunctionTool(target, name, self._method(name), folder, method=True) for name in names]
        self.instance: Any = None
        if not (self.takes_text or self._has("get_reward") or rewarded):
            raise target.error("has neither `step` nor `get_reward`, so nothing gives a reward; add one, or set reward")
        self._check_signatures()

    def construct(self, columns: dict[str, Any], max_turns: int) -> None:
        names, kwargs = self._constructor_names(), dict(self._kwargs)
        if "env_config" in names:
            rest = {key: kwargs.pop(key) for key in list(kwargs) if key not in names}
            kwargs["env_config"] = Settings(rest | kwargs.get("env_config", {}))
        if "extras" in names:
            kwargs["extras"] = {"max_turns": max_turns} | kwargs.get("extras", {}) | columns
        self.instance = self._kind(**kwargs)

    def reset(self, messages: list[Message], columns: dict[str, Any], seed: int) -> list[Message]:
        """Begin the episode, and return the messages of its prompt."""
        if self.starts_with == "init":
            result = _call_with(self.instance.init, copy.deepcopy(messages))
            expected = "(messages, metadata), where each message has a `role` and `content`"
            if not (isinstance(result, tuple) and len(result) == 2 and result[0]):
                raise results.wrong(result, expected)
            return messages if result[0] == messages else results.messages_of(result[0], expected)
        if not self._has("reset"):
            return messages
        names = calls.named(self.instance.reset).keys()
        offered = ({"seed": seed} if "seed" in names else {}) | columns
        if "options" in names and ("options" not in columns or (self.takes_text and names == {"seed", "options"})):
            offered["options"] = columns
        for name in calls.required(self.instance.reset):
            if name not in offered:
                raise results.ShapeError(f"needs `{name}`, but the row has only {', '.join(columns)}")
        result = calls.call(self.instance.reset, offered)
        if isinstance(result, tuple):
            if len(result) != 2 or not isinstance(result[1], Mapping | None):
                raise results.wrong(result, "text, None, or Gymnasium's (observation, info)")
            result = result[0]
        return messages if result is None else _with_text(messages, results.text_of(result))

    def step(self, reply: str) -> StepResult:
        result = _call_with(self.instance.step, reply)
        if isinstance(result, Mapping) and result.keys() >= {"observations", "reward", "done"}:
            messages = results.messages_of(result["observations"] or [], "`observations` as a list of messages")
            return StepResult(messages, results.reward_of(result["reward"]), bool(result["done"]))
        if not (isinstance(result, tuple | list) and len(result) in (3, 5)):
            raise results.wrong(result, STEP_RESULTS)
        observation, reward, terminated, truncated = (*result, False)[:4]
        if terminated not in (True, False) or truncated not in (True, False):
            raise results.wrong(result, STEP_RESULTS)
        messages = [{"role": "user", "content": "" if observation is None else results.text_of(observation)}]
        done = bool(terminated or truncated)
        return StepResult(messages, results.reward_of(reward), done, truncated=done and not terminated)

    def reward(self) -> Score:
        if not self._has("get_reward"):
            return Score(0.0)
        result = calls.call(self.instance.get_reward, {})
        try:
            return rewards.call(lambda: result, {})
        except ValueError as error:
            raise results.ShapeError(str(error)) from None

    def close(self) -> None:
        if self.instance is not None and self._has("close"):
            calls.call(self.instance.close, {})

    def _has(self, name: str) -> bool:
        return callable(getattr(self._kind, name, None))

    def _is_tool(self, name: str) -> bool:
        if name.startswith("_") or name in NOT_TOOLS:
            return False
        member = inspect.getattr_static(self._kind, name, None)
        return self._has(name) and hasattr(member, "__get__") and not isinstance(member, staticmethod | type)

    def _method(self, name: str) -> Callable[..., Any]:
        """Return a method with the signature that it has on an instance."""
        function = getattr(self._kind, name)
        unbound = not isinstance(inspect.getattr_static(self._kind, name), staticmethod | classmethod)
        return types.MethodType(function, self._kind) if unbound else function

    def _constructor_names(self) -> list[str]:
        return list(calls.named(self._method("__init__")))

    def _check_signatures(self) -> None:
        constructor, names = self._method("__init__"), self._constructor_names()
        inherited = constructor.__func__ is object.__init__  # type: ignore[attr-defined]
        takes_all = "env_config" in names or (calls.takes_any_keyword(constructor) and not inherited)
        for key in self._kwargs:
            if key not in names and not takes_all:
                raise self._target.error(f"its constructor does not take `{key}`; remove environment_kwargs.{key}")
        for name in calls.required(constructor):
            if name not in self._kwargs and name not in CONSTRUCTOR_ARGUMENTS:
                raise self._target.error(f"its constructor needs `{name}`; add environment_kwargs.{name}=VALUE")
        for method, given in (("step", 1), ("get_reward", 0), ("close", 0)):
            if self._has(method) and (unfilled := calls.required(self._method(method))[given:]):
                gets = "only the reply" if given else "no arguments"
                raise self._target.error(f"`{method}` needs `{unfilled[0]}`, but gets {gets}; keep that in `reset`")


def _call_with(method: Callable[..., Any], value: Any) -> Any:
    """Call a method with one value, whatever it calls its parameter."""
    for parameter in inspect.signature(method).parameters.values():
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
            return calls.call(method, {}, value)
        return calls.call(method, {"reply" if parameter.kind is parameter.VAR_KEYWORD else parameter.name: value})
    return calls.call(method, {})


def _with_text(messages: list[Message], text: str) -> list[Message]:
    """Return the messages with `text` added to the last of the user's."""
    if not text:
        return messages
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not users:
        return [*messages, {"role": "user", "content": text}]
    last = messages[users[-1]]
    content = last["content"] + ("\n\n" if last["content"] and not text[0].isspace() else "") + text
    return [last | {"content": content} if index == users[-1] else each for index, each in enumerate(messages)]
