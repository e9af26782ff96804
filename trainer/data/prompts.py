"""Rows to token ids, in an order that depends on the seed alone."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from jinja2 import TemplateError

from trainer import seeds
from trainer.data.rows import Dataset, Row
from trainer.errors import UserError


@dataclass(frozen=True)
class Prompt:
    index: int  # the row's place in its data set
    row: Row
    tokens: list[int]


def encode(tokenizer: Any, messages: list[dict[str, Any]]) -> list[int]:
    if tokenizer.chat_template is not None:
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except TemplateError as error:
            raise UserError(
                f"data: the model's chat template refuses the prompt {messages!s:.120} ({error}); change its messages"
            ) from None
        # The template writes the special tokens that the model expects; the tokenizer would add a second BOS.
        return list(tokenizer.encode(text, add_special_tokens=False))
    if len(messages) > 1:
        raise UserError("model.path: its tokenizer has no chat template; give each prompt as one text, not messages")
    return list(tokenizer.encode(messages[0]["content"]))


class Prompts:
    """An endless stream of epochs. The reader's whole state is one number, its position."""

    def __init__(self, dataset: Dataset, tokenizer: Any, max_tokens: int, seed: int | None) -> None:
        """With no seed, rows come in the order of their files."""
        self.dataset = dataset
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._seed = seed
        self._order = functools.lru_cache(1)(self._shuffle)

    def __getitem__(self, index: int) -> Prompt:
        row = self.dataset[index]
        return Prompt(index, row, encode(self._tokenizer, row.messages))

    def draw(self, position: int, count: int) -> tuple[list[Prompt], int]:
        """The next `count` prompts that fit, and the position after them."""
        prompts: list[Prompt] = []
        give_up = position + 2 * len(self.dataset)
        while len(prompts) < count:
            if position == give_up and not prompts:
                raise self._nothing_fits("train")
            epoch, place = divmod(position, len(self.dataset))
            prompt = self[int(self._order(epoch)[place])]
            position += 1
            if self._fits(prompt):
                prompts.append(prompt)
        return prompts, position

    def everything(self) -> list[Prompt]:
        """Each prompt that fits, once."""
        prompts = [prompt for index in range(len(self.dataset)) if self._fits(prompt := self[index])]
        if not prompts:
            raise self._nothing_fits("eval")
        return prompts

    def _fits(self, prompt: Prompt) -> bool:
        return 0 < len(prompt.tokens) <= self._max_tokens

    def _nothing_fits(self, split: str) -> UserError:
        return UserError(
            f"data.{split}: no prompt fits in {self._max_tokens} tokens; raise data.max_prompt_tokens, or lower "
            "rollout.max_new_tokens if the model has no more positions"
        )

    def _shuffle(self, epoch: int) -> np.ndarray:
        if self._seed is None:
            return np.arange(len(self.dataset))
        # RandomState's stream is frozen across NumPy releases; Generator's is not.
        state = np.random.RandomState(seeds.derive(self._seed, "epoch", epoch) % 2**32)
        return state.permutation(len(self.dataset))
