"""Notices about what parsing leaves out of the rows, or reads in a way that their author may not expect."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from trainer.config import Data

MAX_REMARKS = 200
MAX_LISTED_COLUMNS = 12

# JSON and YAML read the `\b` of `\boxed` as a backspace. Tabs and line breaks are common in any text, so those count
# only if the rest of a LaTeX command follows them.
MISREAD = re.compile(
    r"[\a-\r\x1b](?:(?<![\t\n\r])[a-z]+"
    r"|(?<=\t)(?:imes\b|heta\b|riangle|frac|ilde\b|ext(?:bf|it|rm)?\{|(?:an|au|o)\b(?=[^$\n]*\$))"
    r"|(?<=\r)(?:ight|ho\b|angle\b|floor\b|ceil\b|m\b)"
    r"|(?<=\n)(?:eq\b(?! *[=(])|abla\b|otin\b))"
)
CONTROL = re.compile(r"[\0\a\b\v\f\x1b\x85\u2028\u2029]\w*")
ESCAPES = dict(zip("\0\a\b\t\n\v\f\r\x1b\x85\u2028\u2029", "0abtnvfreNLP", strict=True))
NAMES = {"\a": "bell", "\b": "backspace", "\t": "tab", "\n": "line break", "\f": "form feed", "\r": "carriage return"}

# Columns that other trainers apply to the prompt or the rollout. A reward that receives them is no substitute.
NO_TOOLS = "tools are not run unless you set `tools`"
FOR_TOOLS = ("agent_name", "tools_kwargs", "need_tools_kwargs")  # verl's, which a run with tools applies
UNAPPLIED = {
    "agent_name": NO_TOOLS,
    "tools_kwargs": NO_TOOLS,
    "interaction_kwargs": "write the interaction as an `environment` whose `reset` takes it",
    "chat_template_kwargs": "set data.chat_template_kwargs, which applies to every row",
    "enable_thinking": "set data.chat_template_kwargs, which applies to every row",
    "system_prompt": "rename it `system`, or set data.system_prompt",
}
SENTENCES = {
    "lost": "has `{}`, which reaches neither the model nor the reward; rename it, or move it to `extra_info`",
    "unplaced": "has `{}`, but data.prompt_template leaves it out; write {{{{ prompt }}}} where it belongs",
    "agent": "has `agent_name` {}, but verl's agent loops are not run; use `tools`, `environment` or `agent`",
    "replaced": "has a system message of its own, which data.system_prompt replaces",
    "prefill": "ends its prompt with an assistant's turn, which the model continues as a prefill",
    "reply": "ends with an assistant's turn that is left out, because the row has another ground truth; give the turn "
    "`prefix: true` if the model should continue it",
    "truth": "ends its prompt with an assistant's turn, which is read as the ground truth; give the turn "
    "`prefix: true` if the model should continue it",
    "beside truth": "has `{}` in its final assistant's turn, of which only the text becomes the ground truth; put what "
    "the reward needs in a column",
    "misread": "{}; double each backslash in the file",
}


class Taken(NamedTuple):
    """The columns that an environment gets."""

    names: frozenset[str] = frozenset()  # the parameters of its `reset`
    everything: bool = False

    def has(self, column: str) -> bool:
        """Return whether it gets a column, or an entry of one such as `extra_info.level`."""
        wanted = {column, column.partition(".")[0], column.removeprefix("extra_info.").partition(".")[0]}
        return self.everything or not self.names.isdisjoint(wanted)


class Remarks:
    """Collects remarks while a split is parsed, each with the first row that it applies to."""

    def __init__(self, data: Data) -> None:
        self.place = (0, 0)  # the number of the file and the location of the row that is being parsed
        self._first: dict[tuple[str, str], tuple[int, int]] = {}
        self._from_settings = {found for text in _texts(data).values() for found in MISREAD.findall(text)}
        self._misread = False

    def add(self, kind: str, name: str = "") -> None:
        """Record a remark of one of the `SENTENCES`, or of the kind `column` for one that is only in `extra_info`."""
        if kind != "column" or len(self._first) < MAX_REMARKS:
            self._first.setdefault((kind, name), self.place)

    def scan(self, text: Any) -> None:
        """Record the first control character that stands where a LaTeX command was meant."""
        if not self._misread and isinstance(text, str):
            for found in MISREAD.findall(text):
                if not self._misread and found not in self._from_settings:
                    self._misread = True
                    self.add("misread", _misread(found))

    def to_record(self) -> list[list[Any]]:
        return [[*remark, *place] for remark, place in self._first.items()]


def notices(
    record: list[list[Any]], where: Callable[[int, int], str], reads_extra_info: bool, taken: Taken, has_tools: bool
) -> Iterator[str]:
    """Yield a sentence for each remark. `reads_extra_info` says whether a reward receives the other columns."""
    unread = defaultdict(list)
    for kind, name, *place in record:
        plain = name.removeprefix("extra_info.")
        if kind == "column" and plain == "tools_kwargs":
            used = has_tools or plain in taken.names
        elif kind == "column" and plain in FOR_TOOLS:
            used = has_tools or taken.has(name)
        else:
            used = kind in ("column", "lost", "unplaced") and taken.has(name)
        if used:
            continue
        if kind != "column":
            yield f"{where(*place)} {SENTENCES[kind].format(name)}"
        elif remedy := UNAPPLIED.get(plain):
            yield f"{where(*place)} has `{name}`, which never reaches the model; {remedy}"
        elif not (reads_extra_info or "extra_info" in taken.names):
            unread[where(*place)].append(f"`{name:.60}`")
    if listed := [f"{', '.join(names)} (first in {place})" for place, names in unread.items()]:
        more = " and others" * (len(listed) > MAX_LISTED_COLUMNS)
        yield (
            f"these columns reach neither the model nor a reward: {', '.join(listed[:MAX_LISTED_COLUMNS])}{more}; if "
            "the model needs one, write {{ NAME }} in data.prompt_template"
        )


def about_settings(data: Data) -> Iterator[str]:
    """Yield a notice for each setting whose text holds a control character that was probably not meant."""
    for key, text in _texts(data).items():
        if found := CONTROL.search(text) or MISREAD.search(text):
            yield f"data.{key} {_misread(found[0])}; in YAML, double the backslash or use single quotes"


def _texts(data: Data) -> dict[str, str]:
    texts = {"prompt_template": data.prompt_template, "system_prompt": data.system_prompt}
    texts |= {f"chat_template_kwargs.{name}": value for name, value in data.chat_template_kwargs.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def _misread(found: str) -> str:
    name, escape = NAMES.get(found[0], "control character"), f"\\{ESCAPES[found[0]]}"
    return f"holds a {name} (`{escape}`) where `{escape}{found[1:30]}` was probably meant"
