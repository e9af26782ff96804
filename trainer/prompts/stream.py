"""The stream of tokenized prompts. Its order depends only on the seed, and each rank reads only its own share."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.batch.samples import Image, Sample
from trainer.batch.state import Position
from trainer.core import seeds
from trainer.core.errors import UserError
from trainer.data.dataset import Dataset
from trainer.data.messages import Message
from trainer.data.rendering import RowError
from trainer.data.rows import Row
from trainer.prompts.chat import Chat, TooLongError
from trainer.prompts.image_processing import DamagedImageError, ImageProcessor

MAX_TRIED_ROWS = 20_000  # after this many rows that are too long, we conclude that none fits

# A collective: given the slots that this rank flags and the number of slots, it returns those flagged by any rank.
Pool = Callable[[Collection[int], int], list[int]]


@dataclass(frozen=True)
class Prompt:
    """A row with its token ids and its processed images."""

    index: int  # the row's index in its split
    row: Row
    tokens: list[int]
    loss_mask: list[bool] | None = None  # the loss mask of a complete conversation: true for the assistant's tokens
    images: tuple[Image, ...] = ()
    source: str = ""  # in a mixture, the key of its source, such as `data.train.math`

    @property
    def source_name(self) -> str:
        """The name under which its metrics are reported."""
        return self.source.rpartition(".")[2] or self.row.data_source

    def as_sample(self, id: int) -> Sample:
        assert self.loss_mask
        targets = [position for position, trained in enumerate(self.loss_mask) if trained and position]
        span = slice(targets[0], targets[-1] + 1)
        images = tuple(image for image in self.images if image.start < targets[-1])
        prompt, response, loss_mask = self.tokens[: span.start], self.tokens[span], self.loss_mask[span]
        return Sample(id, prompt, response, row=self.index, group=id, loss_mask=loss_mask, images=images)


class PromptStream:
    """An endless stream of prompts, epoch after epoch. A reader's only state is its position in the stream."""

    def __init__(
        self,
        dataset: Dataset,
        chat: Chat,
        max_tokens: int,
        seed: int | None,
        conversations: bool = False,
        image_processor: ImageProcessor | None = None,
        report: Callable[[str], None] = print,
        tools: list[dict[str, Any]] | None = None,
    ) -> None:
        """With `seed=None`, rows come in file order. With `conversations`, they include the assistant's turns.

        `report` is given a notice for each row that is skipped for another reason than its length. `tools` are the
        schemas for the rows that have none of their own.
        """
        self.dataset, self._chat, self._max_tokens, self._seed = dataset, chat, max_tokens, seed
        self._conversations, self._image_processor, self._tools = conversations, image_processor, tools
        self._report, self._reported = report, set[int]()
        self._order = functools.lru_cache(2)(functools.partial(permutation, len(dataset), seed or 0))

    def __getitem__(self, index: int) -> Prompt:
        return self._encoded(index, self.row(index))

    def row(self, index: int) -> Row:
        row = self.dataset[index]
        return row._replace(tools=self._tools) if self._tools and not row.tools else row

    def with_messages(self, prompt: Prompt, messages: list[Message]) -> Prompt:
        """Return a prompt with other messages than those of its row. Raises RowError if they cannot be used."""
        try:
            return self._encoded(prompt.index, prompt.row._replace(messages=messages))
        except TooLongError:
            raise RowError("it is far too long; shorten it, or raise data.max_prompt_tokens") from None

    def text_tokens(self, row: Row) -> tuple[list[int], list[bool] | None]:
        """Return a row's tokens, with only one for each image, and its loss mask. No image is read."""
        # Without a vision encoder, a data set with images has already been refused.
        images = self._image_processor if self._image_processor and row.images else None
        row = images.marked(row) if images else row
        tokens, mask = self._chat.conversation(row) if self._conversations else (self._chat.prompt(row), None)
        if images:
            images.check_count(row, tokens)
        return tokens, mask

    def usable(self, index: int) -> Prompt:
        """Return a row's prompt. A row that cannot be used gets one without tokens, which never fits.

        The row check has passed by now, so such a row is rare, and must not cost the run. Every attempt skips it.
        """
        try:
            return self[index]
        except (RowError, DamagedImageError) as error:
            if index not in self._reported:
                self._reported.add(index)
                where = f"{self.dataset.where(index)}: " * isinstance(error, RowError)
                self._report(f"a row is skipped: {where}{error}")
        except TooLongError:
            pass
        return Prompt(index, self.dataset[index], [])

    def at(self, position: int) -> Prompt:
        """Return the prompt at a position of the stream, whether or not it fits."""
        epoch, offset = divmod(position, len(self.dataset))
        return self.usable(offset if self._seed is None else int(self._order(epoch)[offset]))

    def fits(self, prompt: Prompt) -> bool:
        """Return whether the prompt is within the length limit. A conversation also needs a token to train on."""
        return 0 < len(prompt.tokens) <= self._max_tokens and (prompt.loss_mask is None or any(prompt.loss_mask[1:]))

    def draw(
        self, position: Position, count: int, own: Collection[int], pool: Pool
    ) -> tuple[dict[int, Prompt], Position]:
        """Return this rank's share of the next `count` prompts, skipping those that are too long. Collective.

        The prompts fill slots 0 to `count - 1`, of which this rank reads those in `own`. The slot of a prompt that does
        not fit goes to the next prompt in the stream. Returns the prompts by slot, and the position that follows them.
        """
        assert isinstance(position, int)
        prompts = {slot: self.at(position + slot) for slot in own}
        end = position + count
        while unfit := pool([slot for slot, prompt in prompts.items() if not self.fits(prompt)], count):
            if len(unfit) == count and end - position >= min(2 * len(self.dataset), MAX_TRIED_ROWS):
                raise self.nothing_fits("train")
            prompts |= {slot: self.at(later) for later, slot in enumerate(unfit, end) if slot in prompts}
            end += len(unfit)
        return prompts, end

    def skipped(self, before: Position, after: Position, count: int) -> dict[str, float]:
        """Return the sums for the metrics of the rows that a draw of `count` prompts has skipped."""
        assert isinstance(before, int) and isinstance(after, int)
        return {"skipped_prompts": after - before - count}

    def check_some_fit(self, fitting: Mapping[str, float]) -> None:
        """Refuse to evaluate without a prompt. `fitting` counts them by `Prompt.source`."""
        if not any(fitting.values()):
            raise self.nothing_fits("eval")

    def nothing_fits(self, split: str) -> UserError:
        """Return the error for a split in which every row is too long."""
        remedy = "data.max_prompt_tokens, or lower rollout.max_new_tokens if the model's context is the limit"
        what, remedy = ("conversation", "data.max_tokens") if self._conversations else ("prompt", remedy)
        remedy += ", or mend the rows that the log names as skipped" * bool(self._reported)
        return UserError(f"data.{split}: no {what} fits in {self._max_tokens} tokens; raise {remedy}")

    def _encoded(self, index: int, row: Row) -> Prompt:
        tokens, mask = self.text_tokens(row)
        if not (self._image_processor and row.images):
            return Prompt(index, row, tokens, mask)
        indices, images = self._image_processor.expand(row, tokens)
        return Prompt(index, row, [tokens[at] for at in indices], mask and [mask[at] for at in indices], images)


def permutation(rows: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState's stream is frozen across NumPy releases; Generator's is not.
    return np.random.RandomState(seeds.derive(seed, "epoch", epoch) % 2**32).permutation(rows)
