"""Samples, and which rank and update each belongs to."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np


class Likeliest(NamedTuple):
    """A teacher's likeliest tokens at each position of a response, and their logits: arrays of [positions, k]."""

    tokens: Any
    logits: Any


@dataclass(frozen=True)
class Image:
    """An image in a prompt, where it takes `height` rows of `width` tokens."""

    start: int  # the place of its first token
    height: int
    width: int
    digest: str  # of its file
    pixels: Any = field(default=None, compare=False, repr=False)  # a float32 array with a row for each patch

    @property
    def tokens(self) -> int:
        return self.height * self.width

    @property
    def cells(self) -> np.ndarray:
        """[tokens, 2]: the row and column of each."""
        return np.indices((self.height, self.width)).reshape(2, -1).T


@dataclass
class Sample:
    """One answer, as the ids that were sampled: text is never encoded again."""

    id: int  # position in the step: prompt index * samples per prompt + sample index
    prompt: list[int]
    response: list[int]  # ends with the stop token, unless truncated
    rollout_logprobs: list[float] | None
    truncated: bool
    old_logprobs: list[float] | None = None
    reference_logprobs: list[float] | None = None
    advantage: float = 0.0
    row: int = 0  # the prompt's place in its data set
    spoken: list[int] | None = None  # in a conversation: the places in `response` that are the assistant's
    teacher: Likeliest | None = None
    images: tuple[Image, ...] = ()  # in a conversation, some may lie in `response`

    def __len__(self) -> int:
        """Tokens that the model reads: the last one is only predicted."""
        return len(self.prompt) + len(self.response) - 1

    @property
    def prompt_key(self) -> tuple[Any, ...]:
        """Equal for samples that can share a prompt. Its hash is the same in every process, unlike a string's."""
        return tuple(self.prompt), *((image.start, int(image.digest, 16)) for image in self.images)

    def without_pixels(self) -> "Sample":
        """To be stored or sent far. `rounds.restore_images` brings them back."""
        return replace(self, images=tuple(replace(image, pixels=None) for image in self.images))

    @property
    def predicted(self) -> list[int] | range:
        return range(len(self.response)) if self.spoken is None else self.spoken


def part(ids: range, index: int, parts: int) -> range:
    """One of some consecutive runs whose lengths differ by at most one, the first never empty."""
    return ids[-(-len(ids) * index // parts) : -(-len(ids) * (index + 1) // parts)]


@dataclass(frozen=True)
class Partition:
    """Each rank keeps a part of each update. An update's members do not depend on the number of ranks."""

    ids: range
    updates: int
    ranks: int

    def by_update(self, rank: int) -> list[range]:
        updates = (part(self.ids, index, self.updates) for index in range(self.updates))
        return [part(update, rank, self.ranks) for update in updates if update]

    def of(self, rank: int) -> list[int]:
        return [id for share in self.by_update(rank) for id in share]

    def owner_rank(self, id: int) -> int:
        update = part(self.ids, (id - self.ids.start) * self.updates // len(self.ids), self.updates)
        return (id - update.start) * self.ranks // len(update)
