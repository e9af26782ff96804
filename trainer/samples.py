"""Samples, and which rank and update each belongs to."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Likeliest(NamedTuple):
    """A teacher's likeliest tokens at each position of a response, and their logits: arrays of [positions, k]."""

    tokens: Any
    logits: Any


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

    def __len__(self) -> int:
        """Tokens that the model reads: the last one is only predicted."""
        return len(self.prompt) + len(self.response) - 1

    @property
    def predicted(self) -> list[int] | range:
        return range(len(self.response)) if self.spoken is None else self.spoken


def part(ids: range, index: int, parts: int) -> range:
    """One of some consecutive runs whose lengths differ by at most one, the first never empty."""
    return ids[-(-len(ids) * index // parts) : -(-len(ids) * (index + 1) // parts)]


@dataclass(frozen=True)
class Shares:
    """Each rank keeps a part of each update. An update's members do not depend on the number of ranks."""

    ids: range
    updates: int
    ranks: int

    def by_update(self, rank: int) -> list[range]:
        updates = (part(self.ids, index, self.updates) for index in range(self.updates))
        return [part(update, rank, self.ranks) for update in updates if update]

    def of(self, rank: int) -> list[int]:
        return [id for share in self.by_update(rank) for id in share]

    def keeper(self, id: int) -> int:
        update = part(self.ids, (id - self.ids.start) * self.updates // len(self.ids), self.updates)
        return (id - update.start) * self.ranks // len(update)
