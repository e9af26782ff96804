"""Adapts functions, an environment's methods and verl's tool classes to one interface."""

import copy
import enum
import importlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trainer.data.messages import without_nulls
from trainer.environments import calls, results
from trainer.environments.schemas import resolved, tool_schema
from trainer.environments.specs import Target, with_variables
from trainer.rewards import faults


class Tool:
    """A tool whose code comes from `folder`. With `any_argument`, it also takes those that its schema lacks."""

    def __init__(self, schema: dict[str, Any], folder: Path, any_argument: bool, replay: bool) -> None:
        self.schema, self.folder, self.replay = schema, folder, replay
        self.name: str = schema["function"]["name"]
        self._any_argument = any_argument

    def refusal(self, arguments: Mapping[str, Any]) -> str:
        """Return what is wrong with the names of the arguments, or an empty string."""
        parameters = self.schema["function"].get("parameters", {})
        known = list(parameters.get("properties", {}))
        missing = [f"`{name}`" for name in parameters.get("required", []) if name not in arguments]
        unknown = [f"`{name}`" for name in arguments if name not in known and not self._any_argument]
        problems = [f"needs {', '.join(missing)}"] * bool(missing)
        problems += [f"does not take {', '.join(unknown)}"] * bool(unknown)
        takes = f"Its arguments are: {', '.join(known)}." if known else "It has no arguments."
        return f"`{self.name}` {' and '.join(problems)}. {takes}" if problems else ""

    def run(self, arguments: dict[str, Any], instance: Any, tools_kwargs: Any) -> tuple[str, float | None]:
        """Return the result, and the tool's own reward if it gives one. `instance` is the episode's environment."""
        raise NotImplementedError


class FunctionTool(Tool):
    """A function, or with `method` a method of the environment, for which `function` gives only the signature."""

    def __init__(self, target: Target, name: str, function: Callable[..., Any], folder: Path, method: bool) -> None:
        try:
            schema = tool_schema(name, function)
        except ValueError as error:
            raise target.error(str(error)) from None
        super().__init__(schema, folder, calls.takes_any_keyword(function), bool(getattr(function, "replay", True)))
        self._function = None if method else function
        hints = {key: resolved(function, each.annotation) for key, each in calls.named(function).items()}
        self._enums: dict[str, Any] = {key: hint for key, hint in hints.items() if isinstance(hint, enum.EnumType)}

    def run(self, arguments: dict[str, Any], instance: Any, tools_kwargs: Any) -> tuple[str, float | None]:
        members = {key: kind(arguments[key]) for key, kind in self._enums.items() if key in arguments}
        return results.text_of(calls.call(self._function or getattr(instance, self.name), arguments | members)), None


class SetUpError(Exception):
    """A verl tool's `create` or `release` has failed. They see no argument of the policy's, so it is not to blame."""


class VerlTool(Tool):
    """A subclass of verl's `BaseTool`. As in verl's loop, each call is created, executed and released."""

    def __init__(self, target: Target, kind: type, folder: Path) -> None:
        if not callable(getattr(kind, "execute", None)):
            raise target.error("is a class without verl's `execute`; name a function, or give it as `environment`")
        config = with_variables(target).config
        try:
            schemas = importlib.import_module("verl.tools.schemas")
            given = target.schema and schemas.OpenAIFunctionToolSchema.model_validate(target.schema)
            self._tool = calls.call(kind, {"config": config, "tool_schema": given})
            schema = getattr(self._tool, "tool_schema", None) or self._tool.get_openai_tool_schema()
            if not isinstance(schema, dict):
                schema = schema.model_dump(mode="json", exclude_unset=True, exclude_none=True)
            schema = {"type": "function"} | json.loads(json.dumps(schema))
            parameters = schema["function"].get("parameters", {})
            any_argument = bool(parameters.get("additionalProperties", "properties" not in parameters))
            super().__init__(schema, folder, any_argument, bool(getattr(self._tool, "replay", True)))
        except Exception as error:
            problem = " ".join(faults.describe(error, folder).split())
            raise target.error(f"cannot be constructed ({problem}); fix the class or its configuration") from error

    def run(self, arguments: dict[str, Any], instance: Any, tools_kwargs: Any) -> tuple[str, float | None]:
        own = _mapping(_mapping(tools_kwargs).get(self.name))
        create, execute, release = (_mapping(own.get(f"{each}_kwargs")) for each in ("create", "execute", "release"))
        identifier = None
        if hasattr(self._tool, "create"):
            # Today's verl passes the one argument `create_kwargs`, and earlier releases passed its entries.
            created = _set_up(self._tool.create, create | {"instance_id": None, "create_kwargs": create})
            identifier = created[0] if isinstance(created, tuple) else created
        try:
            result = calls.call(self._tool.execute, execute, identifier, arguments)
        finally:
            if hasattr(self._tool, "release"):
                _set_up(self._tool.release, release, identifier)
        if not (isinstance(result, tuple | list) and len(result) == 3):
            raise results.wrong(result, "(ToolResponse, reward, metrics)")
        return _response_text(result[0]), None if result[1] is None else results.reward_of(result[1])


def load_tool(target: Target, found: Any, folder: Path) -> Tool:
    """Return the tool for a function or class that `tools` names."""
    if isinstance(found, type):
        return VerlTool(target, found, folder)
    if target.module:
        raise target.error("is not a class; name a subclass of BaseTool, or give a function as FILE.py:NAME")
    return FunctionTool(target, target.name, found, folder, method=False)


def _set_up(method: Any, options: dict[str, Any], *positional: Any) -> Any:
    try:
        return calls.call(method, options, *positional)
    except Exception as error:
        raise SetUpError from error


def _mapping(value: Any) -> dict[str, Any]:
    """Return a copy of a part of `tools_kwargs`, which a file may hold as JSON text or have filled with nulls."""
    try:
        return dict(
            copy.deepcopy(without_nulls(json.loads(value) if value and isinstance(value, str) else value)) or {}
        )
    except (TypeError, ValueError):
        raise results.ShapeError(f"got {value!r:.80} in the row's `tools_kwargs`, which must hold objects") from None


def _response_text(response: Any) -> str:
    parts = response if isinstance(response, dict) else getattr(response, "__dict__", {})
    if parts and parts.keys() <= {"text", "image", "video"}:
        if parts.get("image") or parts.get("video"):
            raise results.ShapeError(results.HAS_IMAGE)
        response = parts.get("text") or ""
    return results.text_of(response)
