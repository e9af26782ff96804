"""Turns rows into token ids and loss masks, through a chat template."""

import functools
import re
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from trainer.config import Data
from trainer.core.errors import UserError
from trainer.data import template
from trainer.data.messages import Message, trained_turns
from trainer.data.rows import Row

MARK = "zq7Mark4qz"  # only letters and digits, so that no filter of a template changes it
ASK, REPLY = {"role": "user", "content": MARK}, {"role": "assistant", "content": MARK}


class Chat:
    """A tokenizer and its chat template, checked against the data settings."""

    def __init__(self, tokenizer: Any, data: Data) -> None:
        """If `data.chat_template` is given, set it on `tokenizer`, so that it is saved with the tokenizer."""
        self._tokenizer, self._arguments = tokenizer, data.chat_template_kwargs
        self._special = {token.content: id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        if path := template.locate(data):
            tokenizer.chat_template = template.read(path, data)
            for token in sorted(template.special_tokens(path) - tokenizer.get_added_vocab().keys()):
                if token in tokenizer.chat_template:
                    raise UserError(
                        f"data.chat_template={data.chat_template}: writes {token}, which is no token of the model's "
                        "tokenizer; use the template of a model of the same family"
                    )
        own = tokenizer.chat_template
        self._template: str | None = "".join(own.values()) if isinstance(own, dict) else own
        template.check(self._template, data)
        if data.system_prompt and MARK not in self._render([ASK | {"role": "system"}, ASK | {"content": "?"}]):
            raise UserError("data.system_prompt: the chat template leaves it out; put it in data.prompt_template")

    @functools.cached_property
    def stop_tokens(self) -> list[int]:
        """The id of the token that ends an assistant's turn, as a list that is empty if there is none."""
        if self._template is None:
            return [] if self._tokenizer.eos_token_id is None else [self._tokenizer.eos_token_id]
        try:
            return [self._special[token] for token in self._specials(self._probe([ASK, REPLY])[-1])[:1]]
        except UserError:  # some templates can only render prompts
            return []

    def prompt(self, row: Row) -> list[int]:
        """Return the token ids of a row's prompt, ending where the model's response begins."""
        if self._template is None:
            return self._plain(row.messages)
        self._check_tools(row)
        # The template writes the special tokens that the model expects; the tokenizer would add a second BOS.
        return list(self._tokenizer.encode(self._render(row.messages, row.tools, True), add_special_tokens=False))

    def conversation(self, row: Row) -> tuple[list[int], list[bool]]:
        """Return the token ids of a complete conversation, and its loss mask.

        The mask is true for what the assistant writes, up to and including the token that ends each of its turns.
        """
        if self._template is None:
            prompt = self._plain(row.messages[:-1])
            response = self._tokenizer.encode(row.messages[-1]["content"], add_special_tokens=False) + self.stop_tokens
            return prompt + response, [False] * len(prompt) + [True] * len(response)
        self._check_tools(row)
        text = self._render(row.messages, row.tools)
        spans = self._spans(row, text)
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        loss_mask, span = [], 0
        for first, last in encoded["offset_mapping"]:
            while span < len(spans) and first >= spans[span][1]:
                span += 1
            loss_mask.append(span < len(spans) and last > spans[span][0])
        return list(encoded["input_ids"]), loss_mask

    def _spans(self, row: Row, text: str) -> list[tuple[int, int]]:
        """Return the character ranges of `text` that the assistant writes.

        Rendering longer and longer prefixes of the conversation would not work, because templates rewrite a turn once
        others follow it. Instead, the messages on both sides of each turn are marked, which leaves the turn itself
        unchanged.
        """
        turns = trained_turns(row.messages)
        marked = [_marked(m, index - 1 in turns, index + 1 in turns) for index, m in enumerate(row.messages)]
        pieces = self._render(marked, row.tools).split(MARK)
        if "".join(pieces) != text or len(pieces) != 2 * len(turns) + (turns[-1] < len(marked) - 1):
            raise self._unclear(row, "leaves out, repeats or rewrites a message")
        spans = []
        for number, turn in enumerate(turns):
            offset, piece, message = sum(map(len, pieces[: 2 * number + 1])), pieces[2 * number + 1], marked[turn]
            opening = self._render(marked[:turn], row.tools, True).rpartition(MARK)[2]
            header = opening.removesuffix(self._prefill)
            if not piece.startswith(header):
                raise self._unclear(row, "opens a finished turn in another way than one to be generated")
            start = len(opening if piece.startswith(opening) else header)
            closers = self._closers
            if message.get("tool_calls"):  # some models end a call with a token of its own
                closers = closers + self._specials(self._render(marked[: turn + 1], row.tools))[-1:]
            end = max((piece.rfind(token) + len(token) for token in closers if token in piece[start:]), default=0)
            if not end:
                raise self._unclear(row, "ends a turn with no special token, so the model could not learn to stop")
            # A template may remove the reasoning from earlier turns, as it does at inference.
            said = [message["content"].rpartition("</think>")[2]]
            if turn == turns[-1]:
                said = [str(message.get(key, "")) for key in ("content", "reasoning_content", "thinking")]
            if not all("".join(part.split()) in "".join(piece[:end].split()) for part in said):
                raise self._unclear(row, "leaves out some of what the assistant says")
            spans.append((offset + start, offset + end))
        return spans

    @functools.cached_property
    def _prefill(self) -> str:
        """The text that follows the assistant's header in a prompt but not in a past turn, such as `<think>`."""
        opening, past = self._probe([ASK], True)[-1], self._probe([ASK, REPLY, ASK, REPLY])[1]
        header = commonprefix([opening, past])  # noqa: RUF071 - these are not paths
        return "" if past.removeprefix(header).strip() else opening.removeprefix(header)

    @functools.cached_property
    def _closers(self) -> list[str]:
        """The tokens that end the last turn and an earlier turn.

        The last special token after an earlier turn is left out, because it opens the user's next turn.
        """
        pieces = self._probe([ASK, REPLY, ASK, REPLY])
        return self._specials(pieces[-1])[:1] + self._specials(pieces[2])[:-1][:1]

    def _probe(self, messages: list[Message], prompt: bool = False) -> list[str]:
        """Return the text that the template itself writes before, between and after `messages`."""
        pieces = self._render(messages, None, prompt).split(MARK)
        if len(pieces) != len(messages) + 1:
            raise UserError("data.chat_template: the template in use does not write each message once; set another")
        return pieces

    def _specials(self, text: str) -> list[str]:
        tokens = self._tokenizer.convert_ids_to_tokens(self._tokenizer.encode(text, add_special_tokens=False))
        return [token for token in tokens if token in self._special and token in text]

    def _render(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=prompt, **self._arguments
            )
        except (TemplateError, TypeError, ValueError) as error:
            shown = str(messages).replace(MARK, "")
            raise UserError(
                f"data: the chat template refuses {shown:.120} ({error}); change the row or data.chat_template"
            ) from None

    def _plain(self, messages: list[Message]) -> list[int]:
        if len(messages) > 1:
            raise UserError(
                "model.path: its tokenizer has no chat template; set data.chat_template, or give each prompt as "
                "plain text instead of messages"
            )
        return list(self._tokenizer.encode(messages[0]["content"]))

    def _check_tools(self, row: Row) -> None:
        calls = any("tool_calls" in message for message in row.messages)
        for name, used in {"tools": row.tools, "tool_calls": calls}.items():
            if used and name not in (self._template or ""):
                raise self._unclear(row, f"never reads `{name}`")

    def _unclear(self, row: Row, problem: str) -> UserError:
        return UserError(
            f"data: the chat template {problem}, in {row.messages!s:.120} of {row.data_source}; "
            "set data.chat_template to another template"
        )


def _marked(message: Message, before: bool, after: bool) -> Message:
    """Mark the start or the end of a message's content, inside its white space, which a template may trim."""
    parts = re.match(r"(\s*)(.*\S|)(\s*)", message["content"], re.DOTALL)
    assert parts
    return message | {"content": parts[1] + MARK * before + parts[2] + MARK * after + parts[3]}
