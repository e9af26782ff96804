"""Finds the text that a chat template writes between two turns of the policy, and checks that it can."""

import contextlib
import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from trainer.config import Config
from trainer.core.errors import UserError
from trainer.data import call_formats, template
from trainer.data.messages import ROLES, Message
from trainer.data.rendering import ASK, MARK, REPLY, Renderer, RowError, calling, result
from trainer.data.turns import Span, surrounded

UNNAMED = "unknown"  # stands for the name of a call that could not be parsed
MAX_NAME_LENGTH, MAX_ID_LENGTH = 128, 160
# Llama ends a call with this token, although its template writes it only for built-in tools.
END_OF_MESSAGE = "<|eom_id|>"
# The variables with which templates keep the reasoning of earlier turns.
SWITCHES = {
    "preserve_thinking": "true",
    "keep_past_thinking": "true",
    "clear_thinking": "false",
    "truncate_history_thinking": "false",
}
QUESTION = {"role": "user", "content": "?"}


class Seam(NamedTuple):
    """The text from the end of what the policy says in a turn to the start of its next turn."""

    text: str
    foreign: list[Span]  # the ranges that come from the observation or from the policy, and not from the template


class SeamWriter:
    """Renders an observation after a stand-in for the turn before it, so the cost does not depend on the episode."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer

    def between(self, names: Sequence[str], observation: list[Message], tools: Any, ids: Sequence[str] = ()) -> Seam:
        """Return the seam after a turn that has called the tools `names`, and may have given the calls `ids`.

        Messages that the template refuses or leaves out are given to it as one message of the user instead.
        """
        if not self._renderer.source:
            text = "".join(encodable(message["content"]) for message in observation)
            return Seam(text, [(0, len(text))])
        with contextlib.suppress(RowError):
            return self.exactly(names, observation, tools, ids)
        merged = [{"role": "user", "content": "\n\n".join(message["content"] for message in observation)}]
        with contextlib.suppress(RowError):
            return self.exactly(names, merged, tools)
        return self.exactly([], merged, tools)

    def exactly(self, names: Sequence[str], observation: list[Message], tools: Any, ids: Sequence[str] = ()) -> Seam:
        """Return the seam, or raise RowError if the template does not write these messages as they are."""
        given = "".join([*names, *ids, *(f"{each['content']}{each.get('name')}" for each in observation)])
        stem = unused_stem(given)

        def marked(text: str, label: str) -> str:
            return with_marks(encodable(text), stem, label) if text.strip() else text

        def named(name: str) -> str:
            return marked(name[:MAX_NAME_LENGTH].strip() or UNNAMED, "Name")

        messages, results, remaining_ids = [], itertools.count(), iter(ids)
        for number, message in enumerate(observation):
            role, content = message["role"], marked(message["content"], str(number))
            if role == "tool":
                id = marked(next(remaining_ids, "")[:MAX_ID_LENGTH], "Name")
                messages.append(result(next(results), named(message.get("name") or ""), content, id))
            else:
                messages.append({"role": role if role in ROLES else "user", "content": content})
        text = self._after_turn([named(name) for name in names], messages, tools)
        if any(each["content"].strip() and f"{stem}{at}qz" not in text for at, each in enumerate(observation)):
            raise RowError("the chat template leaves out a message that follows the assistant's turn")
        return without_marks(text, stem)

    @functools.cached_property
    def closers(self) -> set[str]:
        """The tokens that close a turn, any of which can stand for another. GLM's template, for one, has none."""
        if not self._renderer.source or not (last := self._renderer.specials(self._renderer.closing)[:1]):
            return set()
        return {*last, *self._first_special([], [QUESTION]), *self.call_stop, END_OF_MESSAGE}

    @functools.cached_property
    def call_stop(self) -> list[str]:
        """The special token that follows a call, as a list that is empty if there is none."""
        return self._first_special([UNNAMED], [result(0, UNNAMED, "?")])

    def _first_special(self, names: list[str], observation: list[Message]) -> list[str]:
        with contextlib.suppress(RowError):
            text = self.exactly(names, observation, None).text.lstrip()
            return [token for token in self._renderer.specials(text)[:1] if text.startswith(token)]
        return []

    def _after_turn(self, names: list[str], observation: list[Message], tools: Any) -> str:
        if not names:
            return self._after_mark([QUESTION, REPLY, *observation], tools, True)
        with contextlib.suppress(RowError):
            return self._after_calls(names, observation, tools)
        return self._after_calls(names[:1], observation, tools)  # some templates take only one call per turn

    def _after_calls(self, names: list[str], observation: list[Message], tools: Any) -> str:
        if self._writes_calls:
            turn = calling([*((name, {}) for name in names[:-1]), (names[-1], {"text": MARK})])
        else:
            turn = calling([(name, {}) for name in names]) | REPLY
        rest = self._renderer.without_closing(self._after_mark([QUESTION, turn], tools, False))
        text = self._after_mark([QUESTION, turn, *observation], tools, True)
        if not text.startswith(rest):
            raise RowError("the chat template ends a tool call in another way once its result follows")
        return text.removeprefix(rest)

    @functools.cached_property
    def _writes_calls(self) -> bool:
        return call_formats.probe(self._renderer) is not None

    def _after_mark(self, messages: list[Message], tools: Any, prompt: bool) -> str:
        _, found, text = self._renderer.render_adapted(messages, tools, prompt).partition(MARK)
        if not found:
            raise RowError("the chat template leaves out an earlier turn of the assistant")
        return text


def unused_stem(text: str) -> str:
    """Return the beginning for marks that cannot be mistaken for a part of `text`."""
    return next(stem for number in itertools.count() if (stem := f"zq{number}Seam") not in text)


def with_marks(text: str, stem: str, label: str) -> str:
    """Mark text that is given to a template, so that it can be found in the result. `label` is a number or `Name`."""
    return surrounded(text, f"{stem}{label}qz", f"{stem}Endqz")


def without_marks(text: str, stem: str) -> Seam:
    """Return a template's result without the marks, and the ranges that were between them."""
    pieces = re.split(rf"{stem}(?:\d+|Name)qz(.*?){stem}Endqz", text, flags=re.DOTALL)
    ends = list(itertools.accumulate(map(len, pieces)))
    return Seam("".join(pieces), list(zip(ends[::2], ends[1::2], strict=False)))


def encodable(text: str) -> str:
    """Return the text without lone surrogates, which tokenizers refuse."""
    return text.encode(errors="replace").decode()


def check(renderer: Renderer, config: Config, has_tools: bool, takes_text: bool) -> list[str]:
    """Raise UserError if the run's episodes cannot work with its chat template and parser, and return notices."""
    notices, parser = check_template(renderer, has_tools, takes_text), config.rollout.tool_parser
    if has_tools:
        call_formats.choose(renderer, parser)
    elif parser and not config.origin.split:  # another source of a mixture may have tools
        raise UserError(f"rollout.tool_parser={parser}: has no effect, since the environment has no tools; remove it")
    return notices


def check_template(renderer: Renderer, has_tools: bool, takes_text: bool) -> list[str]:
    """Raise UserError if episodes cannot work with the chat template, and return notices."""
    if not renderer.source:
        if has_tools:
            raise UserError("data.chat_template: tools need a chat template, and the model has none; set one")
        return []
    notices = []
    if has_tools and not renderer.reads_tools:
        if not renderer.tools_in_prompt:
            raise UserError(
                "data.tools_in_prompt: the chat template never reads `tools`, so the model would not see them; set "
                "it to true, or set data.chat_template to another template"
            )
        if renderer.data.tools_in_prompt is None:
            notices.append(
                "data.tools_in_prompt: the chat template never reads `tools`, so they are described in the system "
                "message; give the trained model the same description"
            )
    tools, rewritten = call_formats.PROBE_TOOLS if has_tools else None, []
    cases: dict[str, tuple[list[str], Message]] = {}
    if has_tools:
        cases["a tool's result"] = [call_formats.PROBE_NAME], result(0, call_formats.PROBE_NAME, "?")
    if takes_text:
        cases["a user's message"] = [], QUESTION
    for name, (calls, message) in cases.items():
        try:
            SeamWriter(renderer).exactly(calls, [message], tools)
        except RowError as error:
            remedy = "set data.chat_template to another template" + ", or data.tools_in_prompt=true" * bool(calls)
            raise UserError(
                f"data.chat_template: {name} cannot follow a turn, because {str(error).rsplit('; ', 1)[0]}; {remedy}"
            ) from None
        turn = calling([(call, call_formats.PROBE_ARGUMENTS) for call in calls]) if calls else REPLY
        if _rewrites(renderer, turn, message, tools):
            rewritten.append(name)
    return notices + ([_history_notice(renderer, rewritten)] if rewritten else [])


def _rewrites(renderer: Renderer, turn: Message, following: Message, tools: Any) -> bool:
    """Return whether the template changes a turn's prompt, or drops its reasoning, once a message follows the turn."""
    thought = "zq7Thought4qz"
    tagged = turn | {"content": f"<think>\n{thought}\n</think>\n\n{turn['content']}"}
    apart = turn | {"reasoning_content": thought}

    def render(*messages: Message, prompt: bool = True) -> str:
        with contextlib.suppress(RowError):
            return renderer.render_adapted([ASK, *messages], tools, prompt)
        return ""

    thinking = apart if thought in render(apart, prompt=False) else tagged
    later = render(thinking, following)
    # Llama's template has no place for any text beside a call, and the model writes none.
    expected = "tool_calls" not in turn or thought in render(thinking, prompt=False)
    return (expected and thought not in later) or not any(
        text.startswith(render()) for text in (later, render(turn, following))
    )


def _history_notice(renderer: Renderer, after: list[str]) -> str:
    names = template.names(renderer.source or "")
    switches = [f"data.chat_template_kwargs.{name}={value}" for name, value in SWITCHES.items() if name in names]
    return (
        f"the chat template rewrites earlier turns after {' or '.join(after)}, for example by dropping their "
        "reasoning. Episodes keep every token, so the contexts in training differ from those in deployment"
    ) + "".join(f"; to keep the reasoning, set {switch} here and in deployment" for switch in switches[:1])
