"""Messages and chat templates for the tests of rows."""

import json
from pathlib import Path

from tests.support import tiny
from trainer.config import Config
from trainer.data import open_split

PARTS = {
    "skip": "false",
    "content": "m.content",
    "reasoning": "m.reasoning_content",
    "name": "m.name",
    "calls": "m.tool_calls or []",
    "arguments": "c.function.arguments | tojson",
    "tools": "tools or []",
}


def template(**changed):
    """Return a template that writes every part of a row, but for the expressions in `changed`."""
    text = (
        "{% for t in TOOLS %}{{ t | tojson }}{% endfor %}{% for m in messages %}{% if not SKIP %}"
        "<bos>{{ m.role }}{{ NAME }}:{{ REASONING }}{{ CONTENT }}"
        "{% for c in CALLS %}{{ c.function.name }}{{ ARGUMENTS }}{% endfor %}<end>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<bos>assistant:{% endif %}"
    )
    for name, expression in (PARTS | changed).items():
        text = text.replace(name.upper(), f"({expression})")
    return text


def said(role, content, **keys):
    return {"role": role, "content": content, **keys}


def ask(content="q", **keys):
    return said("user", content, **keys)


def reply(content="a", **keys):
    return said("assistant", content, **keys)


def call(name="clock", **arguments):
    """Return a call as OpenAI's files have it, with its arguments as text."""
    text = json.dumps(arguments, separators=(",", ":"))
    return {"id": "1", "type": "function", "function": {"name": name, "arguments": text}}


def read(records, algorithm="grpo", **data):
    """Write the records to rows.jsonl in the current folder, and return the settings and the data set."""
    tiny.make_data(Path("rows.jsonl"), records)
    values = {"model": {"path": "m"}, "data": {"train": "rows.jsonl", **data}, "algorithm": {"name": algorithm}}
    config = Config.model_validate(values)
    return config, open_split(config, "train")
