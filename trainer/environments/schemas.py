"""Derives a tool's schema from its type hints and docstring.

The result equals that of transformers' `get_json_schema`, which imports torch and refuses an incomplete docstring.
"""

import contextlib
import enum
import inspect
import json
import re
import types
import typing
from collections.abc import Callable
from typing import Any

SCALARS: dict[Any, str] = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
CONTAINERS: dict[Any, str] = {list: "array", tuple: "array", dict: "object"}
HEADING = re.compile(r"(Args|Returns|Raises):")
ARGUMENT = re.compile(r"(\s*)(\w+)\s*(?:\([^()]*\))?:(.*)")
CHOICES = re.compile(r"(.*?)\(choices:(.*)\)", re.IGNORECASE)


def tool_schema(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    """Return the schema in OpenAI's format. Raises ValueError with the remedy if a parameter cannot be described."""
    summary, *rest = HEADING.split(inspect.getdoc(function) or "")
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    descriptions, signature = _descriptions(sections.get("Args", "")), inspect.signature(function)
    properties, required = {}, []
    for key, parameter in signature.parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise ValueError(f"`{name}` takes `{key}` only by position, but is called by keyword; remove the `/`")
        if parameter.annotation is parameter.empty:
            raise ValueError(f"`{name}` has no type hint for `{key}`; add one, such as `{key}: str`")
        try:
            properties[key] = _of_hint(resolved(function, parameter.annotation)) | _described(descriptions.get(key))
        except Exception as error:
            raise ValueError(
                f"`{name}` cannot describe `{key}` to the model ({error}); use str, int, float, bool, list, dict, "
                "Literal or a union of them"
            ) from None
        required += [key] * (parameter.default is parameter.empty)
    parameters = {"type": "object", "properties": properties} | ({"required": required} if required else {})
    schema = {"name": name, "description": summary.strip(), "parameters": parameters}
    with contextlib.suppress(Exception):  # the model never writes the result, so it needs no schema
        returns = {"description": sections["Returns"].strip()} if "Returns" in sections else {}
        schema["return"] = _of_hint(resolved(function, signature.return_annotation)) | returns
    return {"type": "function", "function": schema}


def resolved(function: Callable[..., Any], annotation: Any) -> Any:
    """Return one of the function's annotations as a type, even if it is written as text."""
    holder = types.SimpleNamespace(__annotations__={"hint": annotation})
    return typing.get_type_hints(holder, getattr(inspect.unwrap(function), "__globals__", {}))["hint"]


def _descriptions(section: str) -> dict[str, str]:
    """Return the text for each argument. A line that is indented further continues the argument above it."""
    lines: dict[str, list[str]] = {}
    name, depth = "", 0
    for line in filter(str.strip, section.splitlines()):
        if (match := ARGUMENT.fullmatch(line)) and (not name or len(match[1]) <= depth):
            name, depth = match[2], len(match[1])
            lines[name] = [match[3].strip()]
        elif name:
            lines[name].append(line.strip())
    return {name: " ".join(parts).strip() for name, parts in lines.items()}


def _described(text: str | None) -> dict[str, Any]:
    if match := CHOICES.fullmatch(text or ""):
        choices = [each.strip() if isinstance(each, str) else each for each in json.loads(match[2])]
        return {"enum": choices, "description": match[1].strip()}
    return {} if text is None else {"description": text}


def _of_hint(hint: Any) -> dict[str, Any]:
    origin, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any:
        return {}
    if origin is typing.Literal or isinstance(hint, enum.EnumType):
        values = list(inner or (member.value for member in hint))
        kinds = list(dict.fromkeys(SCALARS[type(value)] for value in values))
        return {"type": kinds if kinds[1:] else kinds[0], "enum": values}
    if origin in (typing.Union, types.UnionType):
        options = [_of_hint(each) for each in inner if each is not type(None)]
        return _of_union(options) | ({"nullable": True} if type(None) in inner else {})
    if not (kind := SCALARS.get(origin) or CONTAINERS.get(origin)):
        raise ValueError(f"JSON has no {getattr(hint, '__name__', hint)}")
    if inner and origin is dict:
        return {"type": kind, "additionalProperties": _of_hint(inner[-1])}
    if inner and (origin is list or ... in inner):
        return {"type": kind, "items": _of_hint(inner[0])}
    return {"type": kind} | ({"prefixItems": [_of_hint(each) for each in inner]} if inner else {})


def _of_union(options: list[dict[str, Any]]) -> dict[str, Any]:
    if len(options) == 1:
        return options[0]
    if any(list(option) != ["type"] for option in options):
        return {"anyOf": options}
    kinds = sorted({option["type"] for option in options})
    return {"type": kinds if kinds[1:] else kinds[0]}
