"""The base class of every settings section, and the translation of validation errors into messages for the user."""

import difflib
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from trainer.core.errors import UserError

NO_PLUGINS = "PYDANTIC_DISABLE_PLUGINS"
MAX_MISTAKES = 20  # that are explained, since a file that is not settings at all may have thousands
MAX_TRANSLATIONS = 200  # a whole script of another program is translated at once


class Section(BaseModel):
    """A group of settings. It is immutable, and refuses unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, serialize_by_alias=True, defer_build=True
    )

    @classmethod
    def model_rebuild(cls, **options: Any) -> bool | None:
        """Build the validator without pydantic's plugins. Looking for them reads a file of every installed package."""
        if NO_PLUGINS in os.environ:
            return super().model_rebuild(**options)
        os.environ[NO_PLUGINS] = "1"
        try:
            return super().model_rebuild(**options)
        finally:
            os.environ.pop(NO_PLUGINS, None)

    @classmethod
    def translate(cls, key: str) -> str:
        """Return what to write instead of an unknown key that is another program's, or else an empty string."""
        return ""


def optional_section(kind: type[Section]) -> Any:
    """Declare a section that may be left out. Its default is not validated, so it needs no validator of its own."""
    return Field(default_factory=lambda: kind.model_construct())


def validate[S: Section](schema: type[S], values: Mapping[str, Any], prefix: str = "") -> S:
    """Return `values` as a `schema`, or raise UserError with one line per mistake. `prefix` is put before each key."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        known = [prefix + key for key in (*keys(schema), *_named_keys(schema, values))]
        translations = [(detail, _translations(schema, detail)) for detail in error.errors()]
        translated = [line for _, lines in translations for line in lines][:MAX_TRANSLATIONS]
        details = [detail for detail, lines in translations if not lines]
        if more := max(len(details) - MAX_MISTAKES, 0):
            details.sort(key=lambda detail: detail["type"] != "extra_forbidden")
        lines = translated + [_explain(detail, known, prefix) for detail in details[:MAX_MISTAKES]]
        lines = [line + " (it has a no-break space, which is not a plain one)" * ("\xa0" in line) for line in lines]
        raise UserError("\n".join(lines + [f"and {more:,} more mistake(s)"] * bool(more))) from None


def keys(schema: type[BaseModel]) -> Iterator[str]:
    """Yield every dotted key of `schema`, including the names of its sections."""
    for name, field in schema.model_fields.items():
        key = field.alias or name
        yield key
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from (f"{key}.{inner}" for inner in keys(field.annotation))


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested dicts as one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def suggest(word: str, known: Iterable[str]) -> str:
    """Return `did you mean X?` for the known name nearest to `word`, or an empty string if none is near."""
    names = list(known)
    section, _, leaf = word.rpartition(".")
    siblings = {name.rpartition(".")[2]: name for name in names if name.rpartition(".")[0] == section}
    near = (
        [siblings[name] for name in difflib.get_close_matches(leaf, siblings, 1, 0.8)]
        or [name for name in names if name.rpartition(".")[2] == leaf][:3]
        or [siblings[name] for name in difflib.get_close_matches(leaf, siblings, 1, 0.6)]
        or difflib.get_close_matches(word, names, 1, 0.8)
    )
    return f"did you mean {' or '.join(near)}?" if near else ""


def _translations(schema: type[Section], detail: ErrorDetails) -> list[str]:
    """Return a line for each key under an unknown one, if the schema can translate any of them."""
    key, value = ".".join(str(part) for part in detail["loc"]), detail["input"]
    if not (detail["type"] == "extra_forbidden" or (detail["type"] == "string_type" and isinstance(value, dict))):
        return []
    leaves = dict(islice(flatten({key: value}).items(), MAX_TRANSLATIONS))
    remedies = {leaf: schema.translate(leaf) for leaf in leaves}
    if not any(remedies.values()):
        return []
    return [f"{leaf}={each!s:.80}: unknown key; {remedies[leaf] or 'remove it'}" for leaf, each in leaves.items()]


def _named_keys(schema: type[BaseModel], values: Mapping[str, Any]) -> Iterator[str]:
    """Yield the keys of the sections that the user names, such as those under `services`."""
    for name, field in schema.model_fields.items():
        inner = get_args(field.annotation)[-1:] if isinstance(values.get(name), dict) else ()
        if inner and isinstance(inner[0], type) and issubclass(inner[0], Section):
            yield from (f"{name}.{each}.{key}" for each in values[name] for key in keys(inner[0]))


def _explain(detail: ErrorDetails, known: list[str], prefix: str) -> str:
    key = prefix + ".".join(str(part) for part in detail["loc"])
    value = detail["input"]
    if detail["type"] == "missing":
        inner = next((name for name in known if name.startswith(key + ".")), key)
        return f"{inner}: is required; add {inner}=VALUE"
    if detail["type"] == "extra_forbidden":
        section = key.rpartition(".")[0]
        choices = ", ".join(name.rpartition(".")[2] for name in known if name.rpartition(".")[0] == section)
        remedy = suggest(key, known) or f"the valid keys are {choices}"
        if isinstance(value, dict) and value:
            rest, value = next(iter(flatten(value).items()), ("", value))
            key = f"{key}.{rest}"
            remedy = suggest(key, known) or remedy
        return f"{key}={value!s:.80}: unknown key; {remedy}"
    message = detail["msg"].removeprefix("Value error, ")
    if detail["type"] == "model_type":
        example = next((f", such as {name}" for name in known if name.startswith(key + ".")), "")
        message = f"is a section; set one of its keys{example}"
    elif detail["type"] == "value_error" and isinstance(value, dict):
        return message
    return f"{key}={'null' if value is None else value!s:.80}: {message[0].lower()}{message[1:]}"
