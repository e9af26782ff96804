"""Parses a record into a `Row`, from any of the recognised column layouts."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json

from trainer.config.data import PLACEHOLDER, Data
from trainer.data import image_files
from trainer.data.messages import check_conversation, parse_messages, trained_turns, without_nulls

# Each part of a row comes from the first of its columns that has a value.
COLUMNS = {
    "prompt": ("prompt", "messages", "question", "problem"),
    "answer": ("ground_truth", "answer", "expected_answer"),
    "response": ("response", "completion", "generated_solution", "solution", "answer"),
}
KNOWN = {"system", "tools", "data_source", "reward_model", "extra_info", "images", "videos"}.union(*COLUMNS.values())
WORKED_SOLUTION = re.compile(r".*####(?: |(?=-?\d))(.*)", re.DOTALL)  # as in GSM8K
THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")


class Row(NamedTuple):
    """One example of a data set: its chat messages, and what the reward is given about it."""

    messages: list[dict[str, Any]]
    ground_truth: Any
    data_source: str
    extra_info: dict[str, Any]
    tools: list[dict[str, Any]] | None = None
    images: Sequence[Any] = ()  # bytes and paths from a Parser, and ImageFiles from a Dataset

    @property
    def answered(self) -> bool:
        """Whether the row has a ground truth that is not blank, empty or NaN."""
        truth = self.ground_truth
        return bool(truth.strip()) if isinstance(truth, str) else truth not in (None, []) and truth == truth


def named_columns(data: Data, conversations: bool) -> dict[str, str]:
    """Return the columns that the user has set with `data.PART_column`, by part (prompt, answer or response)."""
    named = {"prompt": data.prompt_column, "answer": None if conversations else data.answer_column}
    return {part: name for part, name in (named | {"response": data.response_column}).items() if name}


class Parser:
    """Parses the records of one file. A bad record raises ValueError with the remedy."""

    def __init__(self, data: Data, conversations: bool, source: str) -> None:
        """Parse prompts, or with `conversations` complete ones for SFT. `source` is the default `data_source`."""
        self._conversations, self._source = conversations, source
        self._template, self._system = data.prompt_template, data.system_prompt
        self._placed = set(PLACEHOLDER.findall(self._template or ""))
        self._named = named_columns(data, conversations)
        self._spellings: dict[tuple[str, ...], dict[str, str]] = {}
        # The other `response` columns hold worked solutions, which are no ground truth.
        self._columns = COLUMNS | ({} if conversations else {"response": COLUMNS["response"][:2]})
        self.found: set[str] | None = None  # the parts whose configured column is in this file

    def __call__(self, record: Any) -> Row:
        """Return the record as a row. Columns that are not recognised reach the reward in `extra_info`."""
        if not isinstance(record, dict):
            raise ValueError('is not a JSON object; write each row as {"prompt": ..., "answer": ...}')
        # NaN is how pandas holds a missing value.
        rest = {key: value for key, value in record.items() if value is not None and value == value}
        if self._named:
            self._find_named(record, rest)
        for written, known in self._respelled(tuple(record)).items():
            if written in rest:
                rest[known] = rest.pop(written)

        messages = self._messages(record, rest)
        verl = _structured("reward_model", rest.pop("reward_model"), dict) if "reward_model" in rest else {}
        extra_info = _structured("extra_info", rest.pop("extra_info"), dict) if "extra_info" in rest else {}
        tools = _structured("tools", rest.pop("tools"), list) if "tools" in rest else None
        if rest.get("videos"):
            raise ValueError("has `videos`, but only text and images are supported; remove or rename the column")
        if self._conversations:
            self._add_response(messages, record, rest)
        truth = None if self._conversations else self._truth(messages, rest, verl)
        source = str(rest.pop("data_source", self._source))
        images = image_files.take(record, rest, messages)
        return Row(messages, truth, source, rest | extra_info, without_nulls(tools) if tools else None, images)

    def _find_named(self, record: dict[str, Any], rest: dict[str, Any]) -> None:
        """Look up the configured columns, and add their values to `rest`.

        A file that lacks one is read by the default column names, so evaluation data may have another layout.
        """
        values = {part: _look_up(record, name) for part, name in self._named.items()}
        present = {part for part, value in values.items() if value is not ...}
        if self.found is None:
            self.found = present
            self._columns = self._columns | {part: (self._named[part],) for part in present}
        for part in present - self.found:
            raise ValueError(f"has `{self._named[part]}`, which the first row lacks; give every row that column")
        rest |= {self._named[part]: values[part] for part in present if values[part] is not None}

    def _respelled(self, names: tuple[str, ...]) -> dict[str, str]:
        """Map other spellings of recognised columns, such as `Question` and `Ground Truth`, to the usual ones."""
        if (found := self._spellings.get(names)) is None:
            plain = {name: re.sub(r"[\s-]+", "_", name.strip().lower()) for name in names}
            found = {name: known for name, known in plain.items() if known in KNOWN and known not in names}
            found = {name: known for name, known in found.items() if name not in self._named.values()}
            if len(self._spellings) < 1000:
                self._spellings[names] = found
        return found

    def _column(self, part: str, rest: dict[str, Any]) -> str | None:
        for column in self._columns[part]:
            if column in rest:
                return column
        return None

    def _missing(self, part: str, record: dict[str, Any]) -> ValueError:
        columns = ", ".join(name if value is not None else f"{name} (empty)" for name, value in record.items())
        remedy = f"name the column one of {', '.join(COLUMNS[part])}, or set data.{part}_column"
        if part in self._named:
            remedy = f"data.{part}_column={self._named[part]} must name a column that has a value"
        return ValueError(f"has no {part} (its columns: {columns or 'none':.200}); {remedy}")

    def _messages(self, record: dict[str, Any], rest: dict[str, Any]) -> list[dict[str, Any]]:
        column = self._column("prompt", rest)
        if column == "prompt" and self._conversations and "messages" in rest and not self._column("response", rest):
            column = "messages"  # as in UltraChat, whose `prompt` only repeats the first of them
        if column:
            messages = parse_messages(column, rest.pop(column), "user")
        elif self._template and "prompt" not in self._placed:
            messages = [{"role": "user", "content": ""}]
        else:
            raise self._missing("prompt", record)
        if self._template:
            for message in messages:
                if message["role"] == "user":
                    message["content"] = PLACEHOLDER.sub(_filler(record, message["content"]), self._template)
        own = messages[0]["role"] in ("system", "developer")
        if self._system:
            messages[:own] = [{"role": "system", "content": self._system}]
        elif not own and isinstance(rest.get("system"), str) and (system := rest.pop("system")).strip():
            messages.insert(0, {"role": "system", "content": system})
        return messages

    def _truth(self, messages: list[dict[str, Any]], rest: dict[str, Any], verl: dict[str, Any]) -> Any:
        """Return the ground truth, and remove a final assistant's turn from `messages`."""
        reply = messages.pop()["content"] if messages[-1]["role"] == "assistant" else None
        if not messages or (messages[-1]["role"] in ("assistant", "system", "developer") and reply is not None):
            raise ValueError("ends with the assistant's turn, but has no user's message before it; add one")
        if (truth := verl.get("ground_truth")) is not None and "answer" not in (self.found or ()):
            return truth
        if column := self._column("answer", rest):
            truth = rest.pop(column)
            worked = column not in ("ground_truth", "expected_answer") and isinstance(truth, str) and "####" in truth
            if worked and (final := WORKED_SOLUTION.match(truth)):
                truth = final[1].strip()
                truth = truth.replace(",", "") if THOUSANDS.fullmatch(truth) else truth
            return truth
        if reply is None and (column := self._column("response", rest)) and isinstance(rest[column], str):
            reply = rest[column]
        return None if "answer" in (self.found or ()) else reply

    def _add_response(self, messages: list[dict[str, Any]], record: dict[str, Any], rest: dict[str, Any]) -> None:
        """Append the response column to `messages` as the assistant's turn, unless they already end with one."""
        named = "response" in (self.found or ())
        if messages[-1]["role"] != "assistant" or named:
            if column := self._column("response", rest):
                value = rest.pop(column)
                messages += parse_messages(column, str(value) if type(value) in (int, float) else value, "assistant")
            elif named or not trained_turns(messages):
                raise self._missing("response", record)
        check_conversation(messages)


def _look_up(record: dict[str, Any], name: str) -> Any:
    """Return a column's value, or `...` if there is no such column. `a.b` is the key `b` of the column `a`."""
    if name in record:
        return record[name]
    outer, _, inner = name.partition(".")
    return _look_up(record[outer], inner) if inner and isinstance(record.get(outer), dict) else ...


def _filler(record: dict[str, Any], prompt: str) -> Callable[[re.Match[str]], str]:
    def fill(match: re.Match[str]) -> str:
        value = prompt if match[1] == "prompt" else _look_up(record, match[1])
        if value is ...:
            columns = ", ".join(record)
            raise ValueError(f"has no `{match[1]}` for data.prompt_template; use `prompt` or one of {columns:.200}")
        return "" if value is None or value != value else str(value)

    return fill


def _structured[Kind](column: str, value: Any, kind: type[Kind]) -> Kind:
    """Return `value` as a `kind`, parsing JSON text. CSV must store objects that way, and Parquet files often do."""
    if isinstance(value, str):
        try:
            value = from_json(value or "null") or kind()
        except ValueError:
            value = None
    if not isinstance(value, kind):
        raise ValueError(
            f"has an invalid `{column}`: `reward_model` and `extra_info` must be JSON objects, and `tools` a list; "
            "fix or rename the column"
        )
    return value
