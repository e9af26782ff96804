"""Parses a record into a `Row`, from any of the recognised column layouts."""

import copy
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json

from trainer.config.data import Data
from trainer.config.entries import PLACEHOLDER
from trainer.data import image_files, layouts
from trainer.data import messages as chat
from trainer.data.messages import Message, NothingToLearnError, parse_messages, without_nulls
from trainer.data.remarks import Remarks

# Each part of a row comes from the first of its columns that has a value.
COLUMNS = {
    "prompt": ("prompt", "messages", "question", "problem"),
    "answer": ("ground_truth", "answer", "expected_answer"),
    "response": ("response", "completion", "generated_solution", "solution", "answer"),
}
KNOWN = {"system", "tools", "data_source", "reward_model", "extra_info", "images", "videos"}.union(*COLUMNS.values())
WORKED_SOLUTION = re.compile(r".*####(?: |(?=-?\d))(.*)", re.DOTALL)  # as in GSM8K
THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")


class SkippedRowError(Exception):
    """A row has nothing to learn from, in a layout whose published files are known to have such rows."""


class Row(NamedTuple):
    """One example of a data set: its chat messages, and what the reward is given about it."""

    messages: list[dict[str, Any]]
    ground_truth: Any
    data_source: str
    extra_info: dict[str, Any]
    tools: list[dict[str, Any]] | None = None
    images: Sequence[Any] = ()  # bytes and paths from a Parser, and ImageFiles from a Dataset
    columns: dict[str, Any] | None = None  # the record as it is written in the file, for an environment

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

    def __init__(
        self, data: Data, conversations: bool, source: str, remarks: Remarks, environment: bool = False
    ) -> None:
        """Parse prompts, or with `conversations` complete ones for SFT. `source` is the default `data_source`.

        For an `environment`, each row keeps its record, and needs no prompt.
        """
        self._conversations, self._source, self._remarks = conversations, source, remarks
        self._environment = environment
        self._template, self._system = data.prompt_template, data.system_prompt
        self._placed = set(PLACEHOLDER.findall(self._template or ""))
        self._named = named_columns(data, conversations)
        self._read = self._placed | set(self._named.values())
        self._read |= {plain for name in self._placed if (plain := _plain(name)) in KNOWN}
        self._spellings: dict[tuple[str, ...], dict[str, str]] = {}
        # The other `response` columns hold worked solutions, which are no ground truth.
        self._columns = COLUMNS | ({} if conversations else {"response": COLUMNS["response"][:2]})
        self._published = False  # whether an earlier row had ShareGPT's or Alpaca's layout
        self.found: set[str] | None = None  # the parts whose configured column is in this file

    def __call__(self, record: Any) -> Row:
        """Return the record as a row. Columns that are not recognised reach the reward in `extra_info`."""
        if self._published and not record:
            raise SkippedRowError("is empty")
        if not isinstance(record, dict):
            raise ValueError('is not a JSON object; write each row as {"prompt": ..., "answer": ...}')
        columns = copy.deepcopy(record) if self._environment else None
        # NaN is how pandas holds a missing value.
        rest = {key: value for key, value in record.items() if value is not None and value == value}
        if self._named:
            self._find_named(record, rest)
        for written, known in self._respelled(tuple(record)).items():
            if written in rest:
                rest[known] = rest.pop(written)

        column, given, published = self._prompt(record, rest)
        self._published |= published
        try:
            if published and given in ([], "", "[]"):
                raise NothingToLearnError("has no messages")
            messages = self._messages(record, rest, column, given)
            last = messages[-1]
            row = self._row(record, rest, column, messages)
            if published and not (self._conversations or row.answered) and _is_empty_reply(last):
                raise NothingToLearnError("has an empty assistant's turn")
            return row._replace(columns=columns) if self._environment else row
        except NothingToLearnError as error:
            if published:
                raise SkippedRowError(str(error).partition(";")[0]) from None
            raise

    def _row(self, record: dict[str, Any], rest: dict[str, Any], column: str, messages: list[Message]) -> Row:
        verl = _structured("reward_model", rest.pop("reward_model"), dict) if "reward_model" in rest else {}
        extra_info = _structured("extra_info", rest.pop("extra_info"), dict) if "extra_info" in rest else {}
        tools = _structured("tools", rest.pop("tools"), list) if "tools" in rest else None
        if rest.get("videos"):
            raise ValueError("has `videos`, but only text and images are supported; remove or rename the column")
        if self._conversations:
            self._add_response(messages, record, rest, column)
        truth = None if self._conversations else self._truth(messages, rest, verl, column)
        source = str(rest.pop("data_source", self._source))
        images = image_files.take(record, rest, messages)
        row = Row(messages, truth, source, rest | extra_info, without_nulls(tools) if tools else None, images)
        self._remark(row, rest, verl, extra_info)
        return row

    def _remark(self, row: Row, rest: dict[str, Any], verl: dict[str, Any], extra_info: dict[str, Any]) -> None:
        """Record the columns that the model does not get, and control characters in the text."""
        texts = [row.ground_truth, *(message["content"] for message in row.messages)]
        for text in texts:
            self._remarks.scan(text)
        for name, value in rest.items():
            self._remark_column("lost" if extra_info.get(name, value) != value else "column", name, value, texts)
        for name, value in extra_info.items():
            self._remark_column("column", f"extra_info.{name}", value, texts)
        for name, value in verl.items():
            if name != "style" and value is not row.ground_truth:
                self._remark_column("column" if self._conversations else "lost", f"reward_model.{name}", value, texts)

    def _remark_column(self, kind: str, name: str, value: Any, texts: list[Any]) -> None:
        """Record a column, unless it is empty, a setting reads it, or it only repeats one of the row's `texts`."""
        if name in self._read or value in (None, "", [], {}) or (isinstance(value, str) and value in texts):
            return
        if isinstance(value, dict) and any(read.startswith(f"{name}.") for read in self._read):
            for key, item in value.items():
                self._remark_column(kind, f"{name}.{key}", item, texts)
        elif name != "agent_name" or value == "tool_agent":
            self._remarks.add(kind, name)
        elif value != "single_turn_agent":
            self._remarks.add("agent", f"{value!r:.60}")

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
            plain = {name: _plain(name) for name in names}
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

    def _prompt(self, record: dict[str, Any], rest: dict[str, Any]) -> tuple[str, Any, bool]:
        """Take the prompt from `rest`. Return its column, its value, and whether it is ShareGPT's or Alpaca's."""
        column = self._column("prompt", rest)
        only_columns = self._template and "prompt" not in self._placed
        named = "prompt" in (self.found or ())
        # In UltraChat and others, a column of text only repeats the first of the messages.
        if column and self._conversations and not self._column("response", rest):
            if column == "prompt" and "messages" in rest:
                column = "messages"
            elif "conversations" in rest and column != "messages" and isinstance(rest[column], str) and not named:
                column = "conversations"
        if not named and (column or only_columns) and (alpaca := self._alpaca(record, rest, column)) is not None:
            return "instruction", alpaca, True
        if column:
            if only_columns and column not in self._read:
                self._remarks.add("unplaced", column)
            if self._environment and rest[column] == "":
                rest[column] = [{"role": "user", "content": ""}]
            return column, rest.pop(column), column in layouts.SHAREGPT_COLUMNS
        if only_columns:
            return "", [{"role": "user", "content": ""}], False
        if not named and (taken := layouts.take(record, rest, self._read)):
            return *taken, True
        if self._environment and not named:
            return "", [{"role": "user", "content": ""}], False
        raise self._missing("prompt", record)

    def _alpaca(self, record: dict[str, Any], rest: dict[str, Any], column: str | None) -> list[Message] | None:
        """Return the messages of an Alpaca row whose prompt is also in `column`, or is made by the prompt template.

        Returns None if the row has another layout, or has another column than `output` for the response.
        """
        if self._column("response", rest) or self._column("answer", rest) or "reward_model" in rest or self.found:
            return None
        output = layouts.alpaca_output(record)
        if not output or output in self._read or (column and not isinstance(rest[column], str)):
            return None
        if not self._conversations and not isinstance(rest.get(output, ""), str | int | float):
            return None  # a reward of the user's own may read it
        reply = layouts.reply(rest.get(output, ""))
        if not column or (self._template and "prompt" not in self._placed):
            return [{"role": "user", "content": ""}, reply]
        # Published files have a `prompt` column that holds the whole example, with the output on its last lines.
        if self._conversations or rest[column].rstrip().endswith(f"\n{reply['content'].strip()}"):
            return taken[1] if (taken := layouts.take(record, rest, self._read)) else None
        return [*parse_messages(column, rest.pop(column), "user"), reply] if reply["content"].strip() else None

    def _messages(self, record: dict[str, Any], rest: dict[str, Any], column: str, given: Any) -> list[Message]:
        messages = parse_messages(column, given, "user")
        if self._conversations:
            for name in [name for name in rest if name in chat.MASK_KEYS]:  # a mask with an entry for each message
                if isinstance(rest[name], list) and len(rest[name]) == len(messages):
                    for message, flag in zip(messages, rest.pop(name), strict=True):
                        message[name] = flag
        if self._template:
            for message in messages:
                if message["role"] == "user":
                    message["content"] = PLACEHOLDER.sub(_filler(record, message["content"]), self._template)
        own = messages[0]["role"] in ("system", "developer")
        if self._system:
            if own and messages[0]["content"] != self._system:
                self._remarks.add("replaced")
            messages[:own] = [{"role": "system", "content": self._system}]
        elif not own and isinstance(rest.get("system"), str) and (system := rest.pop("system")).strip():
            messages.insert(0, {"role": "system", "content": system})
        return messages

    def _truth(self, messages: list[Message], rest: dict[str, Any], verl: dict[str, Any], column: str) -> Any:
        """Return the ground truth. A final assistant's turn stays in `messages` only if it is a prefill."""
        last = messages.pop() if messages[-1]["role"] == "assistant" else None
        if not messages or (messages[-1]["role"] in ("assistant", "system", "developer") and last):
            raise NothingToLearnError("ends with the assistant's turn, but has no user's message before it; add one")
        truth = self._stated_truth(rest, verl)
        stated = truth is not None or "answer" in (self.found or ())
        response = self._column("response", rest)
        # As in TRL, `prompt` holds only what the model is given, whereas `messages` may end with a model answer.
        other = str(truth) if stated else rest.get(response or "")
        if last and (_asks_to_continue(last) or (column == "prompt" and other not in (None, last["content"]))):
            if last["content"] or "tool_calls" in last:
                messages.append(last)
                self._remarks.add("prefill")
        elif last and stated:
            if last != {"role": "assistant", "content": str(truth)}:
                self._remarks.add("reply")
        elif last:
            if column == "prompt":
                self._remarks.add("truth")
            for key in sorted(last.keys() & {"tool_calls", *chat.REASONING_KEYS}):
                self._remarks.add("beside truth", key)
            return last["content"]
        return rest[response] if not stated and response and isinstance(rest[response], str) else truth

    def _stated_truth(self, rest: dict[str, Any], verl: dict[str, Any]) -> Any:
        """Take the ground truth from a column that is meant for it, or return None if there is none."""
        if (truth := verl.get("ground_truth")) is not None and "answer" not in (self.found or ()):
            return truth
        if column := self._column("answer", rest):
            truth = rest.pop(column)
            worked = column not in ("ground_truth", "expected_answer") and isinstance(truth, str) and "####" in truth
            if worked and (final := WORKED_SOLUTION.match(truth)):
                truth = final[1].strip()
                truth = truth.replace(",", "") if THOUSANDS.fullmatch(truth) else truth
            return truth
        return None

    def _add_response(self, messages: list[Message], record: dict[str, Any], rest: dict[str, Any], column: str) -> None:
        """Append the response column to `messages` as the assistant's turn, unless they already end with one.

        As in TRL, the turns in a `prompt` column are then not trained on, and a response continues the last of them.
        """
        named, response = "response" in (self.found or ()), self._column("response", rest)
        last, sharegpt = messages[-1], column in layouts.SHAREGPT_COLUMNS
        continues = last["role"] == "assistant" and column == "prompt" and response in ("response", "completion")
        continues &= not response or rest[response] != last["content"]
        if response and (last["role"] != "assistant" or named or continues):
            value = rest.pop(response)
            added = parse_messages(response, str(value) if type(value) in (int, float) else value, "assistant")
            if column == "prompt":
                if last["role"] == added[0]["role"] == "assistant":
                    given = messages.pop()["content"]
                    added[0] = last | added[0] | {"content": given + added[0]["content"], chat.GIVEN: given}
                for index in chat.assistant_turns(messages):
                    messages[index][chat.MASKED] = True
            messages += added
        elif named or not (last["role"] == "assistant" or chat.assistant_turns(messages) or sharegpt):
            raise self._missing("response", record)
        chat.apply_masks(messages)
        chat.check_conversation(messages)


def _is_empty_reply(message: Message) -> bool:
    return message["role"] == "assistant" and not (message["content"].strip() or "tool_calls" in message)


def _asks_to_continue(message: Message) -> bool:
    return any(message.get(key) is True for key in chat.PREFILL_KEYS)


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _look_up(record: dict[str, Any], name: str) -> Any:
    """Return a column's value, or `...` if there is no such column. `a.b` is the key `b` of the column `a`."""
    if name in record:
        return record[name]
    outer, _, inner = name.partition(".")
    return _look_up(record[outer], inner) if inner and isinstance(record.get(outer), dict) else ...


def _filler(record: dict[str, Any], prompt: str) -> Callable[[re.Match[str]], str]:
    def fill(match: re.Match[str]) -> str:
        value = prompt if match[1] == "prompt" else _look_up(record, match[1])
        if value is ... and match[1] == "input" and layouts.alpaca_output(record):  # Alpaca's `input` is optional
            return ""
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
