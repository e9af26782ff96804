"""Turns a row's messages into text, through a chat template."""

import contextlib
import datetime
import functools
import json
import re
from collections.abc import Callable
from os.path import commonprefix
from typing import Any

from trainer.config import Data
from trainer.core.errors import UserError
from trainer.data import call_ids, jinja, template, tool_prompt
from trainer.data.messages import ARGUMENT_TEXTS, OWN_KEYS, REASONING_KEYS, Message
from trainer.data.rows import Row

MARK = "zq7Mark4qz"  # only letters and digits, so that no filter of a template changes it
ASK, REPLY = {"role": "user", "content": MARK}, {"role": "assistant", "content": MARK}
REASONING_TAG = r"<[^<>]*think[^<>]*>|\s"


class RowError(UserError):
    """The model cannot be given a row as it is. The caller adds the row's file and line."""


class Renderer:
    """A tokenizer's chat template, checked against the data settings. Without a template, the contents are joined."""

    def __init__(
        self, tokenizer: template.Tokenizer, data: Data, vocabulary: int | None = None, episodes: bool = False
    ) -> None:
        """`vocabulary` is the number of rows in the model's embedding. `episodes` is `Config.multi_turn`."""
        self.tokenizer, self.source = tokenizer, "".join(tokenizer.templates.values()) or None
        template.check(self.source, data)
        self.data, self.reads_tools = data, "tools" in template.names(self.source or "")
        needed = episodes and bool(self.source) and not self.reads_tools
        self.tools_in_prompt = needed if data.tools_in_prompt is None else data.tools_in_prompt
        if self.source and "default" not in tokenizer.templates:
            raise UserError("model.path: its tokenizer has no default chat template; set data.chat_template")
        self._templates = {
            name: jinja.compiled(text) for name, text in tokenizer.templates.items() if name in ("default", "tool_use")
        }
        now = datetime.datetime.fromisoformat(data.date) if data.date else datetime.datetime.now()
        self._variables = {"strftime_now": now.strftime, "documents": None} | tokenizer.named
        self._variables |= data.chat_template_kwargs
        self._vocabulary = vocabulary
        # Everything that rendering depends on, in an order that is the same in every process.
        tokens = [sorted(each.items()) for each in (tokenizer.templates, tokenizer.named, tokenizer.added)]
        settings = (data.chat_template_kwargs, data.date, self.tools_in_prompt)
        self.identity = (tokens, sorted(tokenizer.special), *settings, vocabulary)
        self._beyond = [token for token, id in tokenizer.added.items() if vocabulary and id >= vocabulary]
        if data.system_prompt and not self._writes("system"):
            raise UserError("data.system_prompt: the chat template leaves it out; put it in data.prompt_template")

    @property
    def literals(self) -> list[str]:
        """The strings whose presence in a message may change how its row is treated."""
        tested = (jinja.tested_literals(self.tokenizer.templates[name]) for name in self._templates)
        return sorted(set(self._beyond).union(*tested))

    def prompt(self, row: Row) -> str:
        """Return the text of a prompt, up to where the model's response begins or a prefill ends."""
        *earlier, last = messages = self.adapted(row)
        if last["role"] != "assistant":
            return self.render(messages, row.tools, True)
        text = self.render([*earlier, last | {"content": f"{last['content']}{MARK} "}], row.tools)
        if MARK not in text:
            raise RowError("the chat template leaves out the assistant's prefill; set data.chat_template to another")
        text, _, after = text.rpartition(MARK)
        text = _opened_once(text, last["content"].strip())
        return text if after.startswith(" ") else text.rstrip()  # the template trims the content

    def adapted(self, row: Row) -> list[Message]:
        """Return the row's messages in the form that this template writes, where there are two for the same thing."""
        messages = row.messages
        if any(message["role"] == "developer" for message in messages) and not self._writes_developer:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        if any("tool_calls" in message for message in messages) and self._wants_text(messages, row.tools):
            messages = [_with_arguments_as_text(message) for message in messages]
        return self._with_usable_ids(messages)

    def render(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> str:
        """Return what `apply_chat_template` would. With `prompt`, the text ends with the assistant's header."""
        if not self._templates:
            if len(messages) > 1 + (messages[-1]["role"] == "assistant"):
                raise RowError(
                    "the model's tokenizer has no chat template; set data.chat_template, or give each prompt as plain "
                    "text instead of messages"
                )
            return "".join(message["content"] for message in messages)
        if self.tools_in_prompt:
            messages, tools = self._with_tools_in_prompt(messages, tools), None
        return self._apply(messages, tools, prompt)

    def render_adapted(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> str:
        """Render messages that are not yet in the form that this template writes."""
        return self.render(self.adapted(Row(messages, None, "", {}, tools)), tools, prompt)

    @functools.cached_property
    def closing(self) -> str:
        """What the template writes after the text of a conversation's last turn."""
        return self._apply([ASK, REPLY]).rpartition(MARK)[2]

    def without_closing(self, text: str) -> str:
        """Return text that ends with a conversation's last turn, without what closes that turn."""
        if text.endswith(self.closing):
            return text.removesuffix(self.closing)
        return next((text.rpartition(token)[0] for token in self.specials(text)[-1:]), text)

    def written_call(self, name: str, arguments: dict[str, Any], tools: Any = None) -> str | None:
        """Return what the model writes in a turn that only makes this call, or None if the template has no calls."""
        if self.tools_in_prompt and not self._call_example:
            return tool_prompt.hermes_call(name, arguments)
        return self._own_call(name, arguments, None if self.tools_in_prompt else tools)

    def _own_call(self, name: str, arguments: dict[str, Any], tools: Any) -> str | None:
        (turn,) = self._with_usable_ids([calling([(name, arguments)])])
        for form in (turn, _with_arguments_as_text(turn)) if self._templates else ():
            with contextlib.suppress(RowError):
                opening = re.sub(rf"(?:{REASONING_TAG})+\Z", "", self._apply([ASK], tools, True).rpartition(MARK)[2])
                text = self.without_closing(self._apply([ASK, form], tools).rpartition(MARK)[2])
                header = commonprefix([opening, text])  # noqa: RUF071 - these are not paths
                text = text.removeprefix(re.sub(r"<[^<>\s]*\Z", "", header))  # different tags may begin alike
                if name in text and str(arguments) not in text:
                    return text
        return None

    @functools.cached_property
    def _call_example(self) -> str | None:
        """A call in the template's own format, or None if it has none."""
        text = self._own_call("NAME", {"KEY": "VALUE"}, None)
        return text and re.sub(rf"\A(?:{REASONING_TAG})+", "", text)

    def _with_tools_in_prompt(self, messages: list[Message], tools: Any) -> list[Message]:
        if not self._call_example:
            messages = tool_prompt.with_calls_as_text(messages)
        example = self._call_example or tool_prompt.hermes_call("NAME", {"KEY": "VALUE"})
        return tool_prompt.with_tools(messages, tools, example, self._writes_system) if tools else messages

    @functools.cached_property
    def _writes_system(self) -> bool:
        return self._writes("system")

    def _apply(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> str:
        chosen = self._templates.get("default" if tools is None else "tool_use", self._templates["default"])
        visible = [message if len(message) == 2 else _visible(message) for message in messages]
        try:
            return chosen.render(self._variables, messages=visible, tools=tools, add_generation_prompt=prompt)
        except Exception as error:  # a template is a program, and may fail in any way
            raise RowError(
                f"the chat template refuses the row ({str(error).replace(MARK, ''):.300}); change the row or "
                "data.chat_template"
            ) from None

    def specials(self, text: str) -> list[str]:
        """Return the special tokens in `text`, in order."""
        return self._special.findall(text)

    def without_specials(self, text: str) -> str:
        return self._special.sub("", text)

    def check_tokens(self, text: str) -> None:
        """Check that the model's embedding has a row for each added token in `text`."""
        for token in self._beyond:
            if token in text:
                raise self.beyond_embedding(token, self.tokenizer.added[token])

    def beyond_embedding(self, token: str, id: int) -> RowError:
        """Return the error for a token that the tokenizer has but the model does not."""
        cause, remedy = "the row holds", "remove it"
        if token in (self.source or "") or token in self.tokenizer.named.values():
            cause, remedy = "the chat template writes", "set data.chat_template to a template without it"
        return RowError(
            f"{cause} the token {token}, whose id is {id}, but the model's embedding has only {self._vocabulary} rows; "
            f"{remedy}, or resize the embedding"
        )

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        longest_first = sorted(filter(None, self.tokenizer.special), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @functools.cached_property
    def _writes_developer(self) -> bool:
        return self._writes("developer")

    def _with_usable_ids(self, messages: list[Message]) -> list[Message]:
        needed = any("tool_calls" in message for message in messages) and self._names_tools_in_ids
        return call_ids.with_tool_names(messages) if needed else messages

    @functools.cached_property
    def _names_tools_in_ids(self) -> bool:
        """Whether the template writes a call's id but not its tool's name, which the id must then contain."""
        turn = calling([(MARK, {})])
        for form in (turn, _with_arguments_as_text(turn)) if self._templates else ():
            with contextlib.suppress(RowError):
                text = self._apply([ASK | {"content": "?"}, form])
                return _call_id(0) in text and MARK not in text
        return False

    def _writes(self, role: str) -> bool:
        with contextlib.suppress(RowError):
            return MARK in self.render([ASK | {"role": role}, ASK | {"content": "?"}])
        return False

    def _wants_text(self, messages: list[Message], tools: Any) -> bool:
        """Return whether the template takes a call's arguments as text: an object fails, or comes out as Python's."""
        probe = [_with_arguments(message, lambda *_: {MARK: 0}) for message in messages]
        with contextlib.suppress(RowError):
            return str({MARK: 0}) in self.render(probe, tools)
        with contextlib.suppress(RowError):
            self.render([_with_arguments_as_text(message) for message in probe], tools)
            return True
        return False


def calling(calls: list[tuple[str, dict[str, Any]]]) -> Message:
    """Return a turn of the assistant that makes calls, given the name and the arguments of each."""
    entries = [
        {"id": _call_id(number), "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": entries}


def result(number: int, name: str, content: str, id: str = "") -> Message:
    """Return the message with the result of a turn's call, counted from 0. `id` is the one that the policy gave it."""
    return {"role": "tool", "content": content, "name": name, "tool_call_id": id or _call_id(number)}


def _call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's templates demand nine letters or digits


def _opened_once(text: str, prefill: str) -> str:
    """Remove the empty block that a template writes before a prefill which itself opens such a block."""
    if not (tag := re.match(r"<[^\s<>/]+>|\[[A-Z]+\]", prefill)):
        return text
    before, found, after = text.rpartition(prefill)
    opening, closing = re.escape(tag[0]), re.escape(f"{tag[0][0]}/{tag[0][1:]}")
    return re.sub(rf"{opening}\s*(?:{closing}\s*)?\Z", "", before) + found + after


def _visible(message: Message) -> Message:
    """Return the message as transformers gives it to a template, with its reasoning under both usual names."""
    visible = {key: value for key, value in message.items() if key not in OWN_KEYS}
    for key in REASONING_KEYS:
        if key in message:
            return {"thinking": message[key]} | visible | {"reasoning_content": message[key]}
    return visible


def _with_arguments_as_text(message: Message) -> Message:
    texts = dict(enumerate(message.get(ARGUMENT_TEXTS, ())))
    return _with_arguments(message, lambda number, value: texts.get(number) or json.dumps(value, ensure_ascii=False))


def _with_arguments(message: Message, change: Callable[[int, Any], Any]) -> Message:
    """Return the message with `change(number, arguments)` in place of each call's arguments that are not text."""

    def changed(number: int, call: Any) -> Any:
        if not isinstance(call, dict):
            return call
        if "function" in call:
            return call | {"function": changed(number, call["function"])}
        parsed = not isinstance(call.get("arguments", ""), str)
        return call | {"arguments": change(number, call["arguments"])} if parsed else call

    calls = message.get("tool_calls")
    return (
        message | {"tool_calls": [changed(*pair) for pair in enumerate(calls)]} if isinstance(calls, list) else message
    )
