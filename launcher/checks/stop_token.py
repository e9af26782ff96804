"""Checks before the queue that a run with LoRA can learn the token that ends a turn. The job checks it again."""

import contextlib
import re
import struct
import time
from pathlib import Path

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from launcher import console
from launcher.config.settings import Training
from trainer.core.errors import UserError
from trainer.core.files import read_json
from trainer.data import template
from trainer.models import hub, stop_rows

REPLY = "zq7Reply4qz"


def check(settings: Training, cache: hub.Cache) -> None:
    """Print a notice if the token cannot be learned. The weights are not downloaded for this."""
    if not settings.lora.rank:
        return
    folder = hub.fetch(settings.model, cache=cache, patterns=["config.json"])
    path = template.locate(settings.data, cache)
    text = template.read(path, settings.data) if path else template.of_folder(folder)
    # Missing or damaged files, and templates that only transformers can render, are left to the job.
    with contextlib.suppress(UserError, ValueError, TypeError, struct.error, jinja2.TemplateError):
        for notice in stop_rows.notices(settings, folder, _stop_token(settings, folder, text)):
            console.notice(notice)


def _stop_token(settings: Training, folder: Path, text: str | None) -> dict[int, str]:
    """Return the first special token after an assistant's reply, by its id. Without a template, that is EOS."""
    saved = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    contents = {key: value.get("content") if isinstance(value, dict) else value for key, value in saved.items()}
    names = {key: value for key, value in contents.items() if key.endswith("_token") and isinstance(value, str)}
    after = names.get("eos_token", "")
    if text:
        plain = re.sub(r"(\{%-?\s*(?:end)?)generation(?=\s*-?%\})", r"\1with", text)  # a tag of transformers' own
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": REPLY}]
        variables = names | {"messages": messages, "strftime_now": time.strftime} | settings.data.chat_template_kwargs
        after = environment.from_string(plain).render(variables).partition(REPLY)[2]
    added = read_json(folder / "tokenizer.json").get("added_tokens", [])
    written = [token for token in added if token.get("special") and token["content"] in after]
    written.sort(key=lambda token: after.index(token["content"]))
    return {token["id"]: token["content"] for token in written[:1]}
