"""Reads the responses and episodes in a run's `samples/`, one at a time, for `samples` and `report`."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from launcher.runs import Run, lines
from trainer.core import files, secrets

FILE_NAME = re.compile(r"(train|eval)-(\d{1,18})(\.round-\d+\.rank-\d+)?\.jsonl")
MAX_LINE_BYTES = 128 << 20
DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # NaN and Infinity are not JSON, and are read as null


class Place(NamedTuple):
    """Where a sample is stored. Places sort in the order in which their samples were logged."""

    step: int
    file: str
    offset: int


class Message(NamedTuple):
    """A message as text. The label is its role, with a tool's name or a turn's reward."""

    role: str
    label: str
    text: str


@dataclass(frozen=True)
class Sample:
    """One logged response or episode. Any key of its record may be missing, or hold a value of another type."""

    place: Place
    record: dict[str, Any]

    @property
    def reward(self) -> float | None:
        return reward if files.is_number(reward := self.record.get("reward")) else None

    @property
    def end(self) -> str:
        """Why it ended. Earlier releases recorded only whether a response was truncated."""
        return as_text(self.record.get("end") or ("length" if self.record.get("truncated") else "stop"))

    @property
    def error(self) -> str:
        return as_text(self.record.get("error") or "")

    @property
    def failed(self) -> bool:
        return self.end == "failed" or self.record.get("error") is not None

    @property
    def prompt(self) -> list[Message]:
        return _messages(self.record.get("prompt"), "user")

    @property
    def conversation(self) -> list[Message]:
        """The messages after the prompt. A response without an episode is one message."""
        return _messages(self.record.get("conversation") or self.record.get("response"), "assistant")

    def describe(self, *keys: str) -> list[str]:
        """Return `KEY VALUE` for each of these keys that has a value."""
        values = {"source": self.record.get("data_source")} | self.record | {"end": self.end}
        return [f"{key} {_brief(values[key])}" for key in keys if values.get(key) not in (None, "")]


class Samples:
    """The samples of one kind, `train` or `eval`. It counts the damaged lines of the latest `read`."""

    def __init__(self, run: Run, kind: str) -> None:
        self._folder = run.folder / "samples"
        self._files: dict[int, list[str]] = {}
        self._partial: set[int] = set()
        self.damaged, self.first_damaged = 0, ""
        names = os.listdir(self._folder) if self._folder.is_dir() else []  # noqa: PTH208 - paths would be slow
        for match in filter(None, map(FILE_NAME.fullmatch, sorted(names))):
            if match[1] == kind:
                self._files.setdefault(int(match[2]), []).append(match[0])
                if not match[3]:
                    self._partial.add(int(match[2]))
        self.steps = sorted(self._files)

    def has_every_rank(self, step: int) -> bool:
        """Return whether the step was logged with `log.samples=all`."""
        return step not in self._partial

    def read(self, steps: Iterable[int]) -> Iterator[Sample]:
        """Yield the samples of these steps, by round and rank, and skip the lines that are damaged."""
        self.damaged, self.first_damaged = 0, ""
        for step in steps:
            for name in self._files[step]:
                for number, (offset, line) in enumerate(self._lines(name), 1):
                    if record := _parse(line):
                        yield Sample(Place(step, name, offset), record)
                    elif line.text.strip():
                        self.damaged += 1
                        self.first_damaged = self.first_damaged or f"{self._folder}/{name}:{number}"

    def at(self, places: Iterable[Place]) -> Iterator[Sample]:
        """Yield the samples at these places, except those that a resumed run has removed meanwhile."""
        for place in places:
            found = next(self._lines(place.file, place.offset), None)
            if found and (record := _parse(found[1])):
                yield Sample(place, record)

    def _lines(self, name: str, offset: int = 0) -> Iterator[tuple[int, lines.Line]]:
        with contextlib.suppress(FileNotFoundError), (self._folder / name).open("rb") as stream:
            stream.seek(offset)
            for line in lines.read(stream, MAX_LINE_BYTES):
                yield offset, line
                offset = stream.tell()


def as_text(value: Any) -> str:
    """Return a value as text. Secrets are masked here, because a later cut or indent would disguise them."""
    return secrets.mask(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _parse(line: lines.Line) -> dict[str, Any]:
    try:
        record = None if line.cut else DECODER.decode(line.text.decode(errors="replace"))
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


def _brief(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else " ".join(as_text(value).split())


def _messages(value: Any, default_role: str) -> list[Message]:
    if value is None:
        return []
    items = value if isinstance(value, list) else [value]
    return [_message(item if isinstance(item, dict) else {"content": item}, default_role) for item in items]


def _message(message: dict[str, Any], default_role: str) -> Message:
    role = label = _brief(message.get("role") or default_role)
    if name := message.get("name"):
        label += f" {_brief(name)}"
    if branch := message.get("branch"):
        label += f" (branch {_brief(branch)})"
    if message.get("reward") is not None:
        label += f" (reward {_brief(message['reward'])})"
    parts = (message.get("content"), message.get("tool_calls"))
    return Message(role, label, "\n".join(as_text(part) for part in parts if part not in (None, "", [])))
