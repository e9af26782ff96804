"""Turns rows into token ids and loss masks, through a chat template."""

import functools
from typing import Any

from trainer.config import Data
from trainer.data import row_parts, template
from trainer.data.rendering import Renderer
from trainer.data.rows import Row
from trainer.data.turns import Turns

CHUNK_CHARACTERS = 1 << 16


class TooLongError(Exception):
    """A row is so far over the length limit that it was not tokenized in full."""


def check_length(tokenizer: Any, text: str, max_tokens: int) -> None:
    """Raise TooLongError if counting the text in chunks shows that it is far too long.

    The tokenizer needs about a hundred bytes per character, so one huge row could exhaust a rank's memory.
    """
    count = 0
    for end in range(CHUNK_CHARACTERS, len(text), CHUNK_CHARACTERS):
        count += len(tokenizer.encode(text[end - CHUNK_CHARACTERS : end], add_special_tokens=False, verbose=False))
        if count > 2 * max_tokens:
            raise TooLongError


class Chat:
    """A tokenizer and its chat template, checked against the data settings."""

    def __init__(
        self,
        tokenizer: Any,
        data: Data,
        vocabulary: int | None = None,
        max_tokens: int = 1 << 20,
        episodes: bool = False,
    ) -> None:
        """If `data.chat_template` is given, set it on `tokenizer`, so that it is saved with the tokenizer.

        `vocabulary` is the number of rows in the model's embedding. No usable row has more than `max_tokens`.
        `episodes` is `Config.multi_turn`, on which the default of `data.tools_in_prompt` depends.
        """
        self._tokenizer, self._vocabulary, self._max_tokens = tokenizer, vocabulary, max_tokens
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        templates = template.by_name(tokenizer.chat_template)
        own = template.Tokenizer(templates, tokenizer.special_tokens_map, tokenizer.get_added_vocab(), special)
        self.renderer = Renderer(template.with_chosen(own, data), data, vocabulary, episodes)
        self._turns = Turns(self.renderer)
        if data.chat_template:
            tokenizer.chat_template = self.renderer.source

    @functools.cached_property
    def stop_tokens(self) -> list[int]:
        """The id of the token that ends an assistant's turn, as a list that is empty if there is none."""
        token = self._turns.stop_token if self.renderer.source else self._tokenizer.eos_token
        return [self._tokenizer.convert_tokens_to_ids(token)] if token else []

    def prompt(self, row: Row) -> list[int]:
        """Return the token ids of a row's prompt, ending where the model's response begins."""
        text = self._within_reach(self.renderer.prompt(row))
        row_parts.check(self.renderer, row, False)
        # A template writes the special tokens that the model expects; the tokenizer would add a second BOS.
        return self._embedded(self._tokenizer.encode(text, add_special_tokens=not self.renderer.source))

    def conversation(self, row: Row) -> tuple[list[int], list[bool]]:
        """Return the token ids of a complete conversation, and its loss mask.

        The mask is true for what the assistant writes, up to and including the token that ends each of its turns.
        """
        text, spans = self._turns.conversation(row)
        self._within_reach(text)
        row_parts.check(self.renderer, row, True)
        if not self.renderer.source:
            prompt = self._tokenizer.encode(text[: spans[0][0]])
            response = self._tokenizer.encode(text[spans[0][0] :], add_special_tokens=False) + self.stop_tokens
            return self._embedded(prompt + response), [False] * len(prompt) + [True] * len(response)
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        loss_mask, span = [], 0
        for first, last in encoded["offset_mapping"]:
            while span < len(spans) and first >= spans[span][1]:
                span += 1
            loss_mask.append(span < len(spans) and last > spans[span][0])
        return self._embedded(encoded["input_ids"]), loss_mask

    def _within_reach(self, text: str) -> str:
        check_length(self._tokenizer, text, self._max_tokens)
        return text

    def _embedded(self, tokens: list[int]) -> list[int]:
        if self._vocabulary and (highest := max(tokens, default=0)) >= self._vocabulary:
            raise self.renderer.beyond_embedding(self._tokenizer.convert_ids_to_tokens(highest), highest)
        return list(tokens)
