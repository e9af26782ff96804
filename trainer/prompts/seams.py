"""Makes the tokens that are inserted between the turns of an episode, and those of an agent's messages."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

from trainer.data import seams
from trainer.data.messages import Message
from trainer.data.rows import Row
from trainer.data.turns import Span
from trainer.environments.protocol import ToolCall
from trainer.prompts.chat import Chat, check_length

OMISSION = "\n[...]\n"
CHARACTERS_PER_TOKEN = 8  # a first guess at how much of a long text has to be tokenized


def control_tokens(tokenizer: Any) -> dict[int, str]:
    """Return the added tokens by id, except for those that only spell white space or one character, as Gemma's do."""
    return {
        id: token.content
        for id, token in tokenizer.added_tokens_decoder.items()
        if token.special or (len(token.content) > 1 and token.content.replace("\u2581", " ").strip())
    }


class Seams:
    """Encodes observations, with what the chat template writes around them."""

    def __init__(self, chat: Chat, tokenizer: Any, max_observation_tokens: int) -> None:
        self._renderer, self._tokenizer, self._limit = chat.renderer, tokenizer, max_observation_tokens
        self._writer, self._control = seams.SeamWriter(chat.renderer), control_tokens(tokenizer)

    def check(self, has_tools: bool, takes_text: bool) -> list[str]:
        """Raise UserError if episodes cannot work with the chat template, and return notices."""
        return seams.check_template(self._renderer, has_tools, takes_text)

    @functools.cached_property
    def stop_tokens(self) -> list[int]:
        """The id of the token that ends a turn with calls, such as `<|call|>`, as a list that may be empty."""
        return [self._tokenizer.convert_tokens_to_ids(token) for token in self._writer.call_stop]

    def shortened(self, observation: list[Message]) -> list[Message]:
        """Return the messages, each without as much of its middle as it takes to keep to the limit."""
        return [message | {"content": self._shortened(seams.encodable(message["content"]))} for message in observation]

    def between(
        self, last_token: int, calls: Sequence[ToolCall], observation: list[Message], tools: list[dict[str, Any]] | None
    ) -> list[int]:
        """Return the tokens from the end of a sampled turn, whose last is `last_token`, to the start of the next."""
        names, ids = [call.name for call in calls], [call.id for call in calls]
        seam = self._writer.between(names, observation, tools or None, ids)
        tokens = self._encode(seam.text, seam.foreign)
        if last := self._control.get(last_token):
            blank = len(seam.text) - len(seam.text.lstrip())
            for at, (id, (_, end)) in enumerate(tokens):
                if id == last_token or {last, self._control.get(id)} <= self._writer.closers:
                    tokens = tokens[at + 1 :]  # the policy has written this part itself
                    break
                if end > blank:
                    break
        return [id for id, _ in tokens]

    def check_length(self, text: str, most: int) -> None:
        """Raise TooLongError if the text has far more than `most` tokens, without encoding it all."""
        check_length(self._tokenizer, text, most)

    def whole(
        self, messages: list[Message], tools: list[dict[str, Any]] | None, observed: Collection[int], most: int
    ) -> list[int]:
        """Return the tokens of a prompt. The messages at the places `observed` are encoded as observations are."""
        stem = seams.unused_stem(str([messages, tools]))

        def marked(message: Message) -> Message:
            if not any(token in message["content"] for token in self._control.values()):
                return message  # a template may look at how a message begins
            return message | {"content": seams.with_marks(message["content"], stem, "0")}

        guarded = [marked(message) if at in observed else message for at, message in enumerate(messages)]
        text = self._renderer.prompt(Row(guarded, None, "", {}, tools))
        self.check_length(text, most)
        self._renderer.check_tokens(text)
        plain = seams.without_marks(text, stem)
        if not self._renderer.source:  # the tokenizer then writes the special tokens that the model expects
            return list(self._tokenizer.encode(plain.text))
        return [id for id, _ in self._encode(plain.text, plain.foreign)]

    def _encode(self, text: str, foreign: list[Span]) -> list[tuple[int, Span]]:
        """Return each token with its range of `text`. Control tokens that touch a `foreign` range are spelled out."""
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        tokens = []
        for id, (start, end) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
            if id in self._control and any(start < last and end > first for first, last in foreign):
                tokens += [(part, (start, end)) for part in self._spelled(id, text[start:end])]
            else:
                tokens.append((id, (start, end)))
        return tokens

    def _spelled(self, id: int, text: str) -> list[int]:
        """Return ordinary tokens for the `text` of a control token."""
        if id == self._tokenizer.unk_token_id and self._control[id] not in text:
            return [id]  # the vocabulary has nothing else for these characters
        halves = (text[: len(text) // 2], text[len(text) // 2 :]) if len(text) > 1 else ()
        return [part for half in halves for part, _ in self._plain(half)]

    def _plain(self, text: str) -> list[tuple[int, Span]]:
        return self._encode(text, [(0, len(text))])

    def _shortened(self, text: str) -> str:
        reach = CHARACTERS_PER_TOKEN * self._limit
        while len(head := self._plain(text[:reach])) <= 2 * self._limit and reach < len(text):
            reach *= 4
        if len(head) <= self._limit:
            return text
        offset = max(len(text) - reach, 0)
        tail = self._plain(text[offset:]) if offset else head
        keep = (self._limit - len(self._plain(OMISSION))) // 2
        while keep > 0:
            short = text[: head[keep][1][0]] + OMISSION + text[offset + tail[-min(keep + 1, len(tail))][1][1] :]
            if (excess := len(self._plain(short)) - self._limit) <= 0:
                return short
            keep -= (excess + 1) // 2
        return OMISSION
