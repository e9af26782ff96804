"""Finds a chat template's text and checks the settings against it, without loading a tokenizer."""

from pathlib import Path
from typing import Any

import jinja2

from trainer.config import Data
from trainer.core.errors import UserError
from trainer.core.files import read_json, read_text
from trainer.core.schema import suggest
from trainer.models import hub

# The variables that transformers passes to a template, and the names of its own arguments.
RESERVED = "messages conversation tools add_generation_prompt continue_final_message chat_template tokenize"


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
    if text := read_text(folder / "chat_template.jinja"):
        return text
    found = (read_json(folder / name).get("chat_template") for name in ("tokenizer_config.json", "chat_template.json"))
    template = next(filter(None, found), None)
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template


def special_tokens(folder: Path) -> set[str]:
    """Return the special tokens of the tokenizer in `folder`."""
    listed: list[dict[str, Any]] = read_json(folder / "tokenizer.json").get("added_tokens", [])
    listed += read_json(folder / "tokenizer_config.json").get("added_tokens_decoder", {}).values()
    return {token["content"] for token in listed if token.get("special")}


def names(text: str) -> set[str]:
    """Return every name in the template's code. It is only lexed: parsing needs the tags that transformers adds."""
    try:
        return {value for _, kind, value in jinja2.Environment().lex(text) if kind == "name"}
    except jinja2.TemplateSyntaxError as error:
        raise UserError(
            f"data.chat_template: line {error.lineno} is not valid Jinja ({error.message}); fix it"
        ) from None


def check(text: str | None, data: Data) -> None:
    """Check that the template uses `data.system_prompt` and each of `data.chat_template_kwargs`."""
    if text is None and data.system_prompt:
        raise UserError("data.system_prompt: the model has no chat template; set data.chat_template, or remove it")
    for name, value in data.chat_template_kwargs.items():
        setting = f"data.chat_template_kwargs.{name}={value}"
        if text is None:
            raise UserError(f"{setting}: the model has no chat template; set data.chat_template, or remove it")
        if name in RESERVED.split():
            raise UserError(f"{setting}: is filled in for each row, and cannot be set; remove it")
        if name not in names(text):
            raise UserError(f"{setting}: the chat template never reads it; {suggest(name, names(text)) or 'remove it'}")
