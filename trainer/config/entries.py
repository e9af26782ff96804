"""The entries of a mixture: the sources of `data.train` or `data.eval` that have a name and settings of their own."""

import json
import re
from collections import Counter
from pathlib import PurePath
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator, PositiveFloat, PositiveInt

from trainer.config.types import AgentSpec, Arguments, Text, as_list
from trainer.core import schema
from trainer.core.errors import UserError
from trainer.core.schema import Section

BUILTIN, GYM = "builtin:", "reasoning-gym:"
INSTALL_GYM = "install it for that Python, with `pip install '.[reasoning-gym]'` in slurm-rl's folder"
# Single braces are left alone, because prompts are full of LaTeX: filling in `\boxed{answer}` would leak the answer.
PLACEHOLDER = re.compile(r"\{\{\s*(\w[\w .-]*?)\s*\}\}")
METRIC_FAMILIES = ("loss", "reward", "ended")  # as in `train/loss/NAME`, which would read as a source's metric
MAX_NAME_CHARACTERS = 64
FORMS = "a file, folder, glob or OWNER/NAME:CONFIG:SPLIT"


def _has_placeholder(template: str) -> str:
    if not PLACEHOLDER.search(template):
        raise ValueError("would make every prompt the same; write {{ prompt }} or {{ COLUMN }} where the text goes")
    if re.search(r"\{%|\{\{\s*\w+\s*[|\[(]", template):
        raise ValueError("takes no Jinja statements or filters; write only {{ prompt }} or {{ COLUMN }}")
    return template


def listed(sources: Any) -> list[Any]:
    """Return a value of `data.train` or `data.eval` as a list."""
    return sources if isinstance(sources, list) else [] if sources is None else [sources]


def paths(value: Any) -> str | list[str]:
    if not listed(value) or not all(isinstance(spec, str) and spec for spec in listed(value)):
        raise ValueError(f"must be {FORMS}, or a list of those")
    return [str(spec) for spec in value] if isinstance(value, list) else str(value)


def _name(name: str) -> str:
    if not re.fullmatch(rf"[\w-]{{1,{MAX_NAME_CHARACTERS}}}", name):
        raise ValueError(f"is a part of metrics' names, so use up to {MAX_NAME_CHARACTERS} letters, digits, `_` or `-`")
    if name in METRIC_FAMILIES:
        raise ValueError(f"would be confused with the metrics `train/{name}/...`; give the source another `name`")
    return name


PromptTemplate = Annotated[str, AfterValidator(_has_placeholder)]


class Entry(Section):
    """One source of a mixture. `mixture.SETTINGS` says which of the run's settings each key replaces, if it is set."""

    path: Annotated[str | list[str], PlainValidator(paths), PlainSerializer(lambda value: value)]
    name: Annotated[str, AfterValidator(_name)]
    weight: PositiveFloat | None = None
    rows: PositiveInt | None = Field(None, le=10_000_000)  # to generate
    generator_kwargs: Arguments | None = None
    reward: Text | None = None
    reward_kwargs: Arguments | None = None
    reward_special_tokens: bool | None = None
    environment: Text | None = None
    environment_kwargs: Arguments | None = None
    tools: Annotated[list[Text], BeforeValidator(as_list)] | None = None
    agent: AgentSpec = None
    prompt_column: Text | None = None
    answer_column: Text | None = None
    response_column: Text | None = None
    prompt_template: PromptTemplate | None = None
    system_prompt: str | None = None
    chat_template_kwargs: Arguments | None = None
    drop_repeats: bool | None = None
    max_prompt_tokens: PositiveInt | None = None
    max_tokens: PositiveInt | None = None
    max_new_tokens: PositiveInt | None = None
    max_turns: PositiveInt | None = None
    max_episode_tokens: PositiveInt | None = None

    @property
    def is_generated(self) -> bool:
        return isinstance(self.path, str) and self.path.startswith(GYM)

    @property
    def specs(self) -> list[str]:
        """The files, hub ids and tasks to read. A generator's includes, as JSON, all else that decides its rows."""
        options = json.dumps({"rows": self.rows, "arguments": self.generator_kwargs or {}}, sort_keys=True)
        return [f"{self.path}:{options}"] if self.is_generated else listed(self.path)


def is_entry(value: Any) -> bool:
    """Return whether a mapping is one source. Otherwise it holds changes to sources, by their names."""
    return isinstance(value, dict) and "path" in value and not isinstance(value["path"], dict)


def name_of(item: Any) -> str:
    """Return the name of a source that has not been validated. By default, it is the last part of its path."""
    if isinstance(item, dict) and item.get("name") is not None:
        return str(item["name"])
    spec = str(next(iter(listed(item.get("path") if isinstance(item, dict) else item)), ""))
    parts = PurePath(spec.removeprefix(BUILTIN).removeprefix(GYM).removesuffix(".gz")).parts
    last = next((part for part in reversed(parts) if not re.search(r"[*?\[]", part)), "")
    stem = re.sub(r"[:@].*|\.(jsonl?|ndjson|[ct]sv|parquet)$", "", last, flags=re.IGNORECASE)
    return re.sub(r"[^\w-]+", "-", stem).strip("-")[:MAX_NAME_CHARACTERS]


def parse(value: Any, key: str) -> str | list[str] | list[Entry]:
    """Validate the setting `key`. It is a mixture if any of its sources is a mapping or a generator."""
    items = listed(value)
    if not any(isinstance(item, dict | Entry) or str(item).startswith(GYM) for item in items):
        return paths(value)
    if isinstance(value, dict) and value and not value.keys() & Entry.model_fields.keys():
        raise UserError(f"{key}.{next(iter(value))}: there is no source of that name; list the sources in {key}")
    entries = [_entry(item, key, number) for number, item in enumerate(items, 1)]
    for name, count in Counter(entry.name for entry in entries).items():
        if count > 1:
            raise UserError(f"{key}: {count} sources are named `{name}`; give each a `name` of its own")
    return entries


def _entry(item: Any, key: str, number: int) -> Entry:
    if isinstance(item, Entry):
        return item
    values, name = item if isinstance(item, dict) else {"path": item}, name_of(item)
    if not values.get("path"):
        misspelt = schema.suggest("path", values).replace("did you mean", "; is it misspelt as")
        raise UserError(f"{key}: source {number} has no `path`; give it {FORMS}{misspelt}")
    prefix = f"{key}.{name or number}."
    entry = schema.validate(Entry, values | {"name": values.get("name") or name}, prefix)
    if entry.weight is not None and key == "data.eval":
        raise UserError(f"{prefix}weight={entry.weight:g}: has no effect, because every row is evaluated; remove it")
    if not entry.is_generated:
        if any(spec.startswith(GYM) for spec in entry.specs):
            raise UserError(f"{prefix}path={entry.path}: a generator must be a source of its own; list it separately")
        for field, given in schema.flatten(entry.model_dump(include={"rows", "generator_kwargs"})).items():
            if given is not None:
                raise UserError(f"{prefix}{field}={given}: has no effect unless the path is {GYM}NAME; remove it")
    elif not str(entry.path).removeprefix(GYM).isidentifier():
        raise UserError(f"{prefix}path={entry.path}: does not name a generator; write {GYM}NAME")
    for field in {"seed", "size"} & (entry.generator_kwargs or {}).keys():
        remedy = f"set {prefix}rows instead" if field == "size" else "remove it"
        raise UserError(f"{prefix}generator_kwargs.{field}: is chosen when the rows are generated; {remedy}")
    return entry
