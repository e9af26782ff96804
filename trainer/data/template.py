"""Finds a chat template's text and checks the settings against it, without loading a tokenizer."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from pydantic_core import from_json

from trainer.config import Data
from trainer.core.errors import UserError
from trainer.core.files import read_json, read_text
from trainer.core.schema import suggest
from trainer.data import jinja
from trainer.models import hub

# The variables that transformers passes to a template, and the names of its own arguments.
RESERVED = "messages conversation tools add_generation_prompt continue_final_message chat_template tokenize"


class Tokenizer(NamedTuple):
    """What rendering needs to know of a tokenizer."""

    templates: dict[str, str]  # its chat templates by name, such as `default` and `tool_use`
    named: dict[str, str]  # the tokens that a template reads as variables, such as `bos_token`
    added: dict[str, int]  # the ids of its added tokens
    special: set[str]


def repository(spec: str | None) -> hub.Repository | None:
    """Return the hub repository that a value of `data.chat_template` names, or None if it is a local path."""
    name, _, revision = (spec or "").partition("@")
    if not hub.looks_like_id(name) or name.endswith(".jinja"):
        return None
    return hub.Repository("data.chat_template", name, revision or None)


def locate(data: Data, cache: hub.Cache = hub.DEFAULT) -> Path | None:
    """Return the file or folder of `data.chat_template`, downloading it if necessary, or None if it is not set."""
    if found := repository(data.chat_template):
        return cache.download(found, hub.TOKENIZER_FILES)
    return Path(data.chat_template) if data.chat_template else None


def read(path: Path, data: Data) -> str:
    """Return the text of the template that `data.chat_template` names, given its file or folder."""
    try:
        text = of_folder(path) if path.is_dir() else path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(
            f"data.chat_template={data.chat_template:.200}: cannot be read ({getattr(error, 'strerror', error)}); "
            "give a .jinja file, a tokenizer's folder or a hub id"
        ) from None
    if not text or "messages" not in names(text):
        raise UserError(
            f"data.chat_template={data.chat_template}: holds no chat template; give the tokenizer of a chat model"
        )
    return text


def of_folder(folder: Path) -> str | None:
    """Return the default chat template in a tokenizer's folder, or None if it has none."""
    return _templates(folder).get("default")


def _templates(folder: Path) -> dict[str, str]:
    if text := read_text(folder / "chat_template.jinja"):
        return {path.stem: read_text(path) for path in folder.glob("additional_chat_templates/*.jinja")} | {
            "default": text
        }
    found = (read_json(folder / name).get("chat_template") for name in ("tokenizer_config.json", "chat_template.json"))
    return by_name(next(filter(None, found), None))


def by_name(template: str | list[dict[str, str]] | dict[str, str] | None) -> dict[str, str]:
    """Return a tokenizer's `chat_template`, in any of the forms that transformers has for it, as texts by name."""
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}
    return {"default": template} if isinstance(template, str) else template or {}


def read_tokenizer(folder: Path, data: Data, cache: hub.Cache) -> Tokenizer | None:
    """Describe the tokenizer in `folder` from its files, without transformers.

    Returns None if the files leave out tokens that the template may need, which the tokenizer's class then supplies.
    """
    try:
        settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        added, templates = _added_tokens(folder), _templates(folder)
        ids = {token["content"]: token["id"] for token in added}
    except (ValueError, KeyError, TypeError, AttributeError):  # transformers will say what is wrong with the files
        return None
    given = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token")
    }
    named = {name: value for name, value in given.items() if isinstance(value, str)}
    special = {token["content"] for token in added if token.get("special")} | set(named.values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        special |= {token for token in settings.get(key) or () if isinstance(token, str)}
    tokenizer = Tokenizer(templates, named, ids, special)
    if not added:
        return None
    tokenizer = with_chosen(tokenizer, data, cache)
    wanted = {"bos_token", "eos_token"} & names("".join(tokenizer.templates.values()))
    return None if wanted - given.keys() else tokenizer


def with_chosen(tokenizer: Tokenizer, data: Data, cache: hub.Cache = hub.DEFAULT) -> Tokenizer:
    """Return the tokenizer with the template of `data.chat_template`, if that is set."""
    if not (path := locate(data, cache)):
        return tokenizer
    text = read(path, data)
    for token in sorted(special_tokens(path) - tokenizer.added.keys() - tokenizer.special):
        if token in text:
            raise UserError(
                f"data.chat_template={data.chat_template}: writes {token}, which is no token of the model's "
                "tokenizer; use the template of a model of the same family"
            )
    return tokenizer._replace(templates={"default": text})


def special_tokens(folder: Path) -> set[str]:
    """Return the special tokens of the tokenizer in `folder`."""
    return {token["content"] for token in _added_tokens(folder) if token.get("special")}


def _added_tokens(folder: Path) -> list[dict[str, Any]]:
    decoder = read_json(folder / "tokenizer_config.json").get("added_tokens_decoder", {})
    listed = [token | {"id": int(id)} for id, token in decoder.items()]
    return _parse_added_tokens(read_text(folder / "tokenizer.json")) + listed


@functools.lru_cache(2)  # the file has megabytes, and every run of a sweep reads it
def _parse_added_tokens(text: str) -> list[dict[str, Any]]:
    return list(from_json(text or "{}", cache_strings=False).get("added_tokens", []))


@functools.lru_cache(16)
def names(text: str) -> set[str]:
    """Return every name in the template's code."""
    try:
        return {value for _, kind, value in jinja2.Environment().lex(text) if kind == "name"}
    except jinja2.TemplateSyntaxError as error:
        raise jinja.invalid(error) from None


def check(text: str | None, data: Data) -> None:
    """Check that the template uses `data.system_prompt` and each of `data.chat_template_kwargs`."""
    if text is None and data.system_prompt:
        raise UserError("data.system_prompt: the model has no chat template; set data.chat_template, or remove it")
    if text is None and data.tools_in_prompt:
        raise UserError("data.tools_in_prompt: the model has no chat template; set data.chat_template, or remove it")
    for name, value in data.chat_template_kwargs.items():
        setting = f"data.chat_template_kwargs.{name}={value}"
        if text is None:
            raise UserError(f"{setting}: the model has no chat template; set data.chat_template, or remove it")
        if name in RESERVED.split():
            raise UserError(f"{setting}: is filled in for each row, and cannot be set; remove it")
        if name not in names(text):
            raise UserError(f"{setting}: the chat template never reads it; {suggest(name, names(text)) or 'remove it'}")
