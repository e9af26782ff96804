"""Helps to test tools and environments."""

import textwrap
from pathlib import Path
from typing import Any

from trainer.config import Config
from trainer.data.rows import Row
from trainer.environments.protocol import Environment, ToolCall

WAIT_SECONDS = 120


def write(file: Path, text: str) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(textwrap.dedent(text))
    return file


def settings(**values: Any) -> Config:
    return Config.model_validate({"name": "run", "model": {"path": "model"}, "data": {"train": "rows.jsonl"}} | values)


def row(prompt: str = "Play.", extra_info: dict[str, Any] | None = None, **columns: Any) -> Row:
    return Row([{"role": "user", "content": prompt}], "7", "source", extra_info or {}, columns=columns or None)


def use(environment: Environment, name: str, /, **arguments: Any) -> str:
    """Call one tool, and return its result."""
    (message,) = environment.step("", [ToolCall(name, arguments)]).result(WAIT_SECONDS).observation
    assert (message["role"], message["name"]) == ("tool", name)
    return message["content"]
