"""Loads, checks and calls reward functions, which have verl's signature. This package does not import torch."""

import ast
import contextlib
import functools
import importlib
import inspect
import math
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainer.config import GYM_REWARD, NO_REWARD
from trainer.core.errors import UserError
from trainer.core.schema import suggest
from trainer.rewards import faults, gym
from trainer.rewards.maths import math_format_reward, math_reward
from trainer.rewards.signatures import ARGUMENTS, GROUP_ARGUMENTS, Signature

Reward = Callable[..., Any]
BUILT_IN: dict[str, Reward] = {"math": math_reward, "math_format": math_format_reward, GYM_REWARD: gym.gym_reward}
DEFAULT_FUNCTION = "compute_score"
MAX_DETAIL_CHARACTERS = 1000
MODULE, MODULE_FOLDER = "slurm_rl_reward", Path(__file__).with_name("importable")  # every reward file is imported so
COMPLETE = ".complete"  # marks a snapshot that also has the data files beside the reward


@dataclass(frozen=True)
class Score:
    """The result of one reward call."""

    reward: float
    details: dict[str, float | str] = field(default_factory=dict)  # if the reward returned a dict, its other entries

    @property
    def numbers(self) -> dict[str, float]:
        """The details that are numbers, and so can be averaged as metrics."""
        return {name: value for name, value in self.details.items() if not isinstance(value, str)}

    @property
    def correct(self) -> bool:
        """Whether the response counts as correct: `acc` is above 0, or without `acc`, the reward is.

        A reward that also pays for the format can return `acc` to keep the two apart, as verl's do.
        """
        return self.numbers.get("acc", self.reward) > 0


def call(reward: Reward, arguments: dict[str, Any]) -> Score:
    """Call a reward, which may be `async`. Raises ValueError if it returns no finite score."""
    return as_score(result_of(reward, arguments))


def result_of(reward: Reward, arguments: dict[str, Any]) -> Any:
    """Call a function, and wait for it if it is `async`."""
    result = reward(**arguments)
    return _runner().run(result) if inspect.iscoroutine(result) else result


def as_scores(result: Any, count: int) -> list[Score]:
    """Return the scores of a group of `count` responses. Raises ValueError unless there is one for each."""
    results = result.tolist() if hasattr(result, "tolist") else result  # an array or a tensor
    if not isinstance(results, list | tuple) or len(results) != count:
        raise ValueError(f"returned {result!r:.80}, not a list with a score for each of the {count} responses")
    return list(map(as_score, results))


def as_score(result: Any) -> Score:
    """Return what a reward has returned as a score. Raises ValueError if it holds no finite one."""
    details = {
        str(key): _detail(value) for key, value in (result if isinstance(result, dict) else {"score": result}).items()
    }
    if isinstance(score := details.pop("score", ""), str):
        raise ValueError(f"returned {result!r:.80}, not a finite number or a dict with `score`")
    return Score(score, details)


@functools.cache
def _runner() -> Any:
    """Return the one event loop for all calls. A reward's clients stay bound to the loop that they first used."""
    import asyncio

    return asyncio.Runner()


def _detail(value: Any) -> float | str:
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if not isinstance(value, str | bytes) and math.isfinite(number := float(value)):
            return number
    return str(value)[:MAX_DETAIL_CHARACTERS]


def locate(spec: str) -> tuple[Path, str] | None:
    """Return the file and the function name that `spec` gives, or None if the reward is built in or absent."""
    if spec in BUILT_IN or spec == NO_REWARD:
        return None
    file, _, function = (spec, "", DEFAULT_FUNCTION) if spec.endswith(".py") else spec.rpartition(":")
    if not file.endswith(".py") or not function.isidentifier():
        raise UserError(f"reward={spec}: is not a reward; give math, math_format, or FILE.py:function")
    return Path(file), function


def source_of(spec: str, snapshot: Path | None) -> Path | None:
    """Return the file from which the reward's code is read, or None for a built-in reward."""
    location = locate(spec)
    return location and (snapshot / location[0].name if snapshot else location[0]).absolute()


def load(spec: str, snapshot: Path | None = None) -> Reward:
    """Return the reward function for any value of the `reward` setting.

    With a `snapshot` folder, the code and its local imports are loaded from there. Unless the snapshot is complete,
    `__file__` is still the original file's path, so that data files next to it are found.
    """
    location, source = locate(spec), source_of(spec, snapshot)
    if not (location and source):
        if spec == GYM_REWARD:
            gym.library()  # which takes seconds, and so must not count towards the first call
        return BUILT_IN[spec]
    file, name = location
    seen_at = source if snapshot and (snapshot / COMPLETE).exists() else file.absolute()
    os.environ.update(RL_REWARD_SOURCE=str(source), RL_REWARD_FILE=str(seen_at))
    sys.path[:0] = map(str, dict.fromkeys([source.parent, seen_at.parent, MODULE_FOLDER]))
    sys.modules.pop(MODULE, None)
    try:
        module = importlib.import_module(MODULE)
    except BaseException as error:
        problem = faults.describe(error, source.parent)
        raise UserError(f"reward={spec}: does not import ({problem}); fix the file") from error
    function = getattr(module, name, None)
    if not callable(function):
        raise UserError(f"reward={spec}: {file.name} has no function `{name}`; name one that it defines")
    return function


def check(spec: str, extra: Mapping[str, Any] = {}) -> None:
    """Check the reward and `extra`, its `reward_kwargs`, by parsing the file. The file is not run."""
    signature = parsed_signature(spec)
    for key in extra.keys() & (GROUP_ARGUMENTS if signature and signature.takes_group else ARGUMENTS):
        raise UserError(f"reward_kwargs.{key}={extra[key]}: is filled in for each response; remove it")
    location = locate(spec)
    if location is None:
        for key, value in extra.items():
            if spec != "math":
                raise UserError(f"reward_kwargs.{key}={value}: reward={spec} takes none; remove it")
            if key != "wrong" or type(value) not in (int, float) or value > 0:
                raise UserError(f"reward_kwargs.{key}={value}: reward={spec} takes only `wrong`, a number up to 0")
        return
    file, name = location
    try:
        tree = ast.parse(file.read_bytes(), str(file))
    except OSError as error:
        raise UserError(f"reward={spec}: cannot read {file} ({error.strerror}); check the path") from None
    except (SyntaxError, ValueError) as error:
        raise UserError(f"reward={spec}: is not valid Python ({error}); fix the file") from None
    if name in (functions := _functions(tree)):
        if signature and not functions[name].decorator_list and (problem := signature.problem(extra)):
            raise UserError(f"reward={spec}: {problem}")
    elif not any(may_bind(node, name) for node in ast.walk(tree)):
        remedy = suggest(name, functions) or f"it defines {', '.join(functions) or 'none'}"
        raise UserError(f"reward={spec}: {file.name} has no function `{name}`; {remedy}")


def may_bind(node: ast.AST, name: str) -> bool:
    """Whether a node of a parsed file may define `name`."""
    if isinstance(node, ast.alias):
        return (node.asname or node.name) in (name, "*")
    if isinstance(node, ast.Name):
        return node.id == name and isinstance(node.ctx, ast.Store)
    return isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == name


def parsed_signature(spec: str, snapshot: Path | None = None) -> Signature | None:
    """Return the signature that the reward's file shows, or None if the function is not defined there.

    A decorator may make any function async, so one that has a decorator counts as async.
    """
    location, source = locate(spec), source_of(spec, snapshot)
    if not (location and source):
        return Signature()
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        if function := _functions(ast.parse(source.read_bytes())).get(location[1]):
            signature = Signature.parsed(function)
            return replace(signature, is_async=True) if function.decorator_list else signature
    return None


def _functions(tree: ast.Module) -> dict[str, ast.FunctionDef | ast.AsyncFunctionDef]:
    return {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
