"""Rows to token ids, through a chat template."""

import functools
import re
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from trainer.config import Data
from trainer.core.errors import UserError
from trainer.data import messages as turns
from trainer.data import template
from trainer.data.messages import Message
from trainer.data.rows import Row

MARK = "zq7Mark4qz"  # letters and digits, which no filter of a template changes
ASK, REPLY = {"role": "user", "content": MARK}, {"role": "assistant", "content": MARK}


class Chat:
    def __init__(self, tokenizer: Any, data: Data) -> None:
        """A template from elsewhere is set on `tokenizer`, so that it is saved with it."""
        self._tokenizer, self._arguments = tokenizer, data.chat_template_kwargs
        self._special = {token.content: id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        if path := template.locate(data):
            tokenizer.chat_template = template.borrowed(path, data)
            for token in sorted(template.special_tokens(path) - tokenizer.get_added_vocab().keys()):
                if token in tokenizer.chat_template:
                    raise UserError(
                        f"data.chat_template={data.chat_template}: writes {token}, which is no token of the model's "
                        "tokenizer; take the template of a model of the same family"
                    )
        own = tokenizer.chat_template
        self._template: str | None = "".join(own.values()) if isinstance(own, dict) else own
        template.check(self._template, data)
        if data.system_prompt and MARK not in self._render([ASK | {"role": "system"}, ASK | {"content": "?"}]):
            raise UserError("data.system_prompt: the chat template leaves it out; put it in data.prompt_template")

    @functools.cached_property
    def stop_tokens(self) -> list[int]:
        """The id that ends an assistant's turn, if any."""
        if self._template is None:
            return [] if self._tokenizer.eos_token_id is None else [self._tokenizer.eos_token_id]
        try:
            return [self._special[token] for token in self._specials(self._probe([ASK, REPLY])[-1])[:1]]
        except UserError:  # a template may be made for prompts alone
            return []

    def prompt(self, row: Row) -> list[int]:
        if self._template is None:
            return self._plain(row.messages)
        self._check_tools(row)
        # The template writes the special tokens that the model expects; the tokenizer would add a second BOS.
        return list(self._tokenizer.encode(self._render(row.messages, row.tools, True), add_special_tokens=False))

    def conversation(self, row: Row) -> tuple[list[int], list[bool]]:
        """Token ids, and whether each is trained on: what the assistant writes, up to the token that ends its turn."""
        if self._template is None:
            prompt = self._plain(row.messages[:-1])
            response = self._tokenizer.encode(row.messages[-1]["content"], add_special_tokens=False) + self.stop_tokens
            return prompt + response, [False] * len(prompt) + [True] * len(response)
        self._check_tools(row)
        text = self._render(row.messages, row.tools)
        spans = self._spans(row, text)
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        trained, place = [], 0
        for first, last in encoded["offset_mapping"]:
            while place < len(spans) and first >= spans[place][1]:
                place += 1
            trained.append(place < len(spans) and last > spans[place][0])
        return list(encoded["input_ids"]), trained

    def _spans(self, row: Row, text: str) -> list[tuple[int, int]]:
        """Where in `text` the assistant writes.

        Rendering ever longer beginnings would not tell, since templates rewrite a turn once others follow it. So the
        messages on both sides of each turn are marked, which leaves the turn itself as it is.
        """
        places = turns.trained(row.messages)
        marked = [_marked(m, index - 1 in places, index + 1 in places) for index, m in enumerate(row.messages)]
        pieces = self._render(marked, row.tools).split(MARK)
        if "".join(pieces) != text or len(pieces) != 2 * len(places) + (places[-1] < len(marked) - 1):
            raise self._unclear(row, "leaves out, repeats or rewrites a message")
        spans = []
        for number, place in enumerate(places):
            offset, piece, message = sum(map(len, pieces[: 2 * number + 1])), pieces[2 * number + 1], marked[place]
            opening = self._render(marked[:place], row.tools, True).rpartition(MARK)[2]
            header = opening.removesuffix(self._prefill)
            if not piece.startswith(header):
                raise self._unclear(row, "opens a finished turn in another way than one to be generated")
            start = len(opening if piece.startswith(opening) else header)
            closers = self._closers
            if message.get("tool_calls"):  # some models end a call with a token of its own
                closers = closers + self._specials(self._render(marked[: place + 1], row.tools))[-1:]
            end = max((piece.rfind(token) + len(token) for token in closers if token in piece[start:]), default=0)
            if not end:
                raise self._unclear(row, "ends a turn with no special token, so the model could not learn to stop")
            # Reasoning may be taken out of earlier turns, as it is when the model is used.
            said = [message["content"].rpartition("</think>")[2]]
            if place == places[-1]:
                said = [str(message.get(key, "")) for key in ("content", "reasoning_content", "thinking")]
            if not all("".join(part.split()) in "".join(piece[:end].split()) for part in said):
                raise self._unclear(row, "leaves out some of what the assistant says")
            spans.append((offset + start, offset + end))
        return spans

    @functools.cached_property
    def _prefill(self) -> str:
        """What a prompt has after the assistant's header and a past turn has not, such as `<think>`."""
        opening, past = self._probe([ASK], True)[-1], self._probe([ASK, REPLY, ASK, REPLY])[1]
        header = commonprefix([opening, past])  # noqa: RUF071 - they are no paths
        return "" if past.removeprefix(header).strip() else opening.removeprefix(header)

    @functools.cached_property
    def _closers(self) -> list[str]:
        """The tokens that end the last turn and an earlier one. A lone token after the latter opens the user's."""
        pieces = self._probe([ASK, REPLY, ASK, REPLY])
        return self._specials(pieces[-1])[:1] + self._specials(pieces[2])[:-1][:1]

    def _probe(self, messages: list[Message], prompt: bool = False) -> list[str]:
        """The template's own text around each of `messages`."""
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
            raise UserError(f"data: the chat template refuses {shown:.120} ({error}); change either") from None

    def _plain(self, messages: list[Message]) -> list[int]:
        if len(messages) > 1:
            raise UserError(
                "model.path: its tokenizer has no chat template; set data.chat_template, or give each prompt as "
                "one text, not messages"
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
            "set data.chat_template to another"
        )


def _marked(message: Message, before: bool, after: bool) -> Message:
    """The marks go inside the white space around the content, which a template may trim."""
    parts = re.match(r"(\s*)(.*\S|)(\s*)", message["content"], re.DOTALL)
    assert parts
    return message | {"content": parts[1] + MARK * before + parts[2] + MARK * after + parts[3]}
