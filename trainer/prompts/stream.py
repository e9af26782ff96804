"""Rows as token ids, in an order that depends on the seed alone. Each rank reads only its own."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from trainer.batch.samples import Image, Sample
from trainer.core import seeds
from trainer.core.errors import UserError
from trainer.data.dataset import Dataset
from trainer.data.rows import Row
from trainer.prompts.chat import Chat
from trainer.prompts.image_processing import ImageProcessor

MOST_TRIED = 20_000  # rows, before it is taken that none fits

# From this rank's flagged places among so many, those of all ranks.
Pool = Callable[[Collection[int], int], list[int]]


@dataclass(frozen=True)
class Prompt:
    index: int  # the row's place in its data set
    row: Row
    tokens: list[int]
    spoken: list[bool] | None = None  # in a whole conversation, the assistant's tokens
    images: tuple[Image, ...] = ()

    def as_sample(self, id: int) -> Sample:
        assert self.spoken
        targets = [position for position, trained in enumerate(self.spoken) if trained and position]
        span = slice(targets[0], targets[-1] + 1)
        images = tuple(image for image in self.images if image.start < targets[-1])
        prompt, response, loss_mask = self.tokens[: span.start], self.tokens[span], self.spoken[span]
        return Sample(id, prompt, response, row=self.index, group=id, loss_mask=loss_mask, images=images)


class PromptStream:
    """An endless stream of epochs. The reader's whole state is one number, its position."""

    def __init__(
        self,
        dataset: Dataset,
        chat: Chat,
        max_tokens: int,
        seed: int | None,
        whole: bool = False,
        sight: ImageProcessor | None = None,
    ) -> None:
        """With no seed, rows come in the order of their files. `whole` rows include the assistant's answers."""
        self.dataset, self._chat, self._max_tokens, self._seed, self._whole = dataset, chat, max_tokens, seed, whole
        self._sight, self._order = sight, functools.lru_cache(2)(self._shuffle)

    def __getitem__(self, index: int) -> Prompt:
        row = self.dataset[index]
        if not (self._sight and row.images):  # without a tower, a data set with images has been refused
            return Prompt(index, row, *self._encode(row))
        tokens, spoken = self._encode(self._sight.marked(row))
        places, images = self._sight.expand(row, tokens)
        return Prompt(index, row, [tokens[at] for at in places], spoken and [spoken[at] for at in places], images)

    def _encode(self, row: Row) -> tuple[list[int], list[bool] | None]:
        return self._chat.conversation(row) if self._whole else (self._chat.prompt(row), None)

    def at(self, position: int) -> Prompt:
        epoch, place = divmod(position, len(self.dataset))
        return self[place if self._seed is None else int(self._order(epoch)[place])]

    def fits(self, prompt: Prompt) -> bool:
        return 0 < len(prompt.tokens) <= self._max_tokens and (prompt.spoken is None or any(prompt.spoken[1:]))

    def draw(self, position: int, count: int, own: Collection[int], pool: Pool) -> tuple[dict[int, Prompt], int]:
        """This rank's of the next `count` prompts that fit, by their place among those, and the position after all.

        The place of one that does not fit goes to the next in the stream.
        """
        prompts = {place: self.at(position + place) for place in own}
        end = position + count
        while unfit := pool([place for place, prompt in prompts.items() if not self.fits(prompt)], count):
            if len(unfit) == count and end - position >= min(2 * len(self.dataset), MOST_TRIED):
                raise self.nothing_fits("train")
            prompts |= {place: self.at(later) for later, place in enumerate(unfit, end) if place in prompts}
            end += len(unfit)
        return prompts, end

    def nothing_fits(self, split: str) -> UserError:
        remedy = "data.max_prompt_tokens, or lower rollout.max_new_tokens if the model has no more positions"
        what, remedy = ("conversation", "data.max_tokens") if self._whole else ("prompt", remedy)
        return UserError(f"data.{split}: no {what} fits in {self._max_tokens} tokens; raise {remedy}")

    def _shuffle(self, epoch: int) -> np.ndarray:
        # RandomState's stream is frozen across NumPy releases; Generator's is not.
        state = np.random.RandomState(seeds.derive(self._seed or 0, "epoch", epoch) % 2**32)
        return state.permutation(len(self.dataset))
