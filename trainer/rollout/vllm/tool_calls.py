"""Finds the tool calls in a turn of the policy, with vLLM's parsers."""

import functools
import itertools
import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.parser.harmony_utils import get_encoding
from vllm.parser.parser_manager import ParserManager
from vllm.tool_parsers import ToolParserManager

from trainer.config import Config
from trainer.core.errors import UserError
from trainer.data import call_formats
from trainer.environments.protocol import ToolCall
from trainer.prompts.chat import Chat
from trainer.prompts.seams import control_tokens
from trainer.rewards import reasoning

# Harmony's channels are left to its parser.
REASONING = {opening: closing for opening, closing in reasoning.TAGS.items() if "<|channel|>" not in opening}
REASONING_TAGS = {*REASONING, *REASONING.values()}
MAX_PREFILL_TOKENS = 4096
HARMONY_CALL = "<|call|>"
# Llama's parser returns no arguments for those that are not an object.
NOT_AN_OBJECT = re.compile(r'"(?:parameters|arguments)"\s*:\s*[^\s{]')


class ToolCallParser:
    """The parser for the chat template's format, or the one that `rollout.tool_parser` names."""

    def __init__(self, config: Config, chat: Chat, tokenizer: Any) -> None:
        """Raise UserError unless the parser recovers a call that the template writes."""
        self._format = call_formats.choose(chat.renderer, config.rollout.tool_parser)
        self._tokenizer, self._control = tokenizer, control_tokens(tokenizer)
        self._malformed = [ToolCall("", {}, f"Error: the tool call is malformed. {self._format.advice}")]
        self._landmark = re.compile(
            f"(?P<call>{self._format.start})|{'|'.join(map(re.escape, sorted(REASONING_TAGS)))}", re.S
        )
        self._end = re.compile(self._format.end)
        self._prepared = functools.lru_cache(8)(self._prepare)  # making a parser copies the tokenizer's vocabulary
        for name in ("vllm.parser", "vllm.tool_parsers"):  # they log a traceback for each malformed call
            logging.getLogger(name).setLevel(logging.CRITICAL)
        probe = call_formats.probe(chat.renderer)
        # A special token at the end of a reply has stopped it, unless it is a part of the call.
        self._stops = {token for token in chat.renderer.tokenizer.special if token not in (probe or "</tool_call>")}
        self._verify(probe)

    def parse(self, context: list[int], reply: list[int], tools: list[dict[str, Any]]) -> list[ToolCall]:
        """Return the calls in `reply`, which follows `context`. If any is malformed, return one call with an error."""
        if self._format.parser == call_formats.HARMONY:
            return self._from_harmony(self._harmony_tokens(reply), tools)
        if reply and self._control.get(reply[-1]) in self._stops:
            reply = reply[:-1]
        return self._from_text(open_reasoning(context, self._control, self._tokenizer) + self._decode(reply), tools)

    def before_calls(self, text: str) -> str:
        """Return the text before the first call, or nothing if the format does not say where a call begins."""
        found = re.search(self._format.start, text, re.S)
        return text[: found.start()] if found else ""

    def _verify(self, probe: str | None) -> None:
        setting, tools = f"rollout.tool_parser={self._format.parser}", call_formats.PROBE_TOOLS
        try:
            self._prepared(json.dumps(tools))
        except Exception as error:  # each parser has its own demands, and its own exceptions
            raise UserError(f"{setting}: does not work with the model's tokenizer ({error}); name another") from None
        if probe is None:
            return
        if self._format.parser == call_formats.HARMONY:
            found = self._from_harmony(get_encoding().encode(probe + HARMONY_CALL, allowed_special="all"), tools)
        else:
            found = self._from_text(probe, tools)
        if found != [ToolCall(call_formats.PROBE_NAME, call_formats.PROBE_ARGUMENTS)]:
            raise UserError(
                f"{setting}: does not recover a call as the chat template writes it ({probe!r:.200}); name the parser "
                "for that format"
            )

    def _prepare(self, schemas: str) -> tuple[Any, Any]:
        """Return a request with these tools, and its parser. For Harmony, which keeps state, return the class."""
        tools = json.loads(schemas)
        request = ChatCompletionRequest(messages=[], **({"tools": tools, "tool_choice": "auto"} if tools else {}))
        if self._format.parser == call_formats.HARMONY:
            return request, ParserManager.get_parser(self._format.parser, enable_auto_tools=True, is_harmony=True)
        return request, ToolParserManager.get_tool_parser(self._format.parser)(self._tokenizer, request.tools)

    def _from_text(self, text: str, tools: list[dict[str, Any]]) -> list[ToolCall]:
        request, parser = self._prepared(json.dumps(tools))
        text, attempts, closed = self._outside_reasoning(text)
        if not attempts and self._format.start != call_formats.NOTHING:
            return []
        try:
            found = parser.extract_tool_calls(text.strip(), request).tool_calls
            # For the other formats, vLLM makes up random ids.
            calls = [_checked(call.function, call.id if self._format.has_ids else "") for call in found]
        except Exception:  # the policy may write anything, and a parser may fail on it in any way
            return self._malformed
        emptied = self._format.parser.startswith("llama") and any(not call.arguments for call in calls)
        return (
            self._malformed
            if len(calls) < attempts or not closed or (emptied and NOT_AN_OBJECT.search(text))
            else calls
        )

    def _outside_reasoning(self, text: str) -> tuple[str, int, bool]:
        """Return the text without its reasoning, how many calls it begins, and whether the last of them ends.

        Nothing is left of a text whose reasoning is unfinished. A tag within a call belongs to the call's arguments.
        """
        kept, attempts = "", 0
        while found := self._landmark.search(text):
            before, rest = text[: found.start()], text[found.end() :]
            if found["call"]:
                if not (end := self._end.search(text, found.end())):
                    return kept + text, attempts + 1, False
                kept, text, attempts = kept + text[: end.end()], text[end.end() :], attempts + 1
            elif found[0] in REASONING:
                _, closing, text = rest.partition(REASONING[found[0]])
                kept, attempts = (kept + before, attempts) if closing else ("", 0)
            else:  # the reasoning began without a tag
                kept, text, attempts = "", rest, 0
        return kept + text, attempts, True

    def _from_harmony(self, tokens: list[int], tools: list[dict[str, Any]]) -> list[ToolCall]:
        request, kind = self._prepared(json.dumps(tools))
        attempted = tokens[-1:] == get_encoding().encode(HARMONY_CALL, allowed_special="all")
        try:
            functions = kind(self._tokenizer, request.tools).parse("", request, True, tokens)[2] or []
            attempted |= bool(functions)
            calls = [_checked(function) for function in functions]
        except Exception:  # as for the other parsers
            calls = []
        return self._malformed if attempted and not calls else calls

    def _harmony_tokens(self, reply: list[int]) -> list[int]:
        """Return the reply in the vocabulary that Harmony's library brings, whatever ids the tokenizer has."""
        tokens = []
        for control, ids in itertools.groupby(reply, self._control.__contains__):
            text = self._decode(list(ids))
            tokens += get_encoding().encode(text, allowed_special="all" if control else set(), disallowed_special=())
        return tokens

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def open_reasoning(context: list[int], control: Mapping[int, str], tokenizer: Any) -> str:
    """Return the tag of the reasoning that the generation prompt or a prefill has left open, if there is one."""

    def in_turn(id: int) -> bool:
        return id not in control or control[id] in REASONING_TAGS

    own = list(itertools.takewhile(in_turn, reversed(context[-MAX_PREFILL_TOKENS:])))
    tags = reasoning.TAG.findall(tokenizer.decode(own[::-1], clean_up_tokenization_spaces=False))
    return tags[-1] if tags and tags[-1] in REASONING else ""


def _checked(function: Any, id: str = "") -> ToolCall:
    """Return a call of vLLM's as ours, or raise ValueError if it has no name or its arguments are no JSON object."""
    arguments = from_json(function.arguments.encode(), allow_inf_nan=False)
    if not (function.name.strip().encode() and isinstance(arguments, dict)):
        raise ValueError("a call needs a name and an object of arguments")
    return ToolCall(function.name.strip(), arguments, id=id)
