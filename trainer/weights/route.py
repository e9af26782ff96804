"""Plans how weights get from the ranks that train them to the ranks that want them. Imports no torch.

Every rank derives its own part of the same plan, so nothing is negotiated.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest
from typing import NamedTuple, Protocol

import numpy as np

from trainer.models.slices import TensorSlice
from trainer.models.weights import Weight

ALIGNMENT = 16  # of each message in a bucket, in bytes


class Source(Protocol):
    def sources(self, weight: Weight, rank: int) -> list[tuple[int, TensorSlice]]:
        """The ranks nearest to `rank` that between them hold the whole weight once, with their shares."""

    def location(self, weight: Weight) -> Hashable:
        """Equal for weights of one shape that the same ranks hold."""


class Destination(Protocol):
    def share(self, weight: Weight, rank: int) -> TensorSlice | None:
        """What this rank wants of it."""

    def location(self, weight: Weight) -> Hashable:
        """Equal for weights of one shape that the same ranks want."""


class Message(NamedTuple):
    peer: int
    region: TensorSlice
    nbytes: int  # in the bucket: 0 for what a rank has itself


@dataclass(frozen=True)
class Slab:
    """A weight, or a part of one that is too large for a bucket."""

    weight: Weight
    sends: list[Message]
    receives: list[Message]
    last: bool


@dataclass
class Bucket:
    load: np.ndarray  # [2, ranks]: the bytes that each rank sends and receives
    slabs: list[Slab] = field(default_factory=list)


class Route:
    def __init__(
        self,
        weights: Sequence[Weight],
        source: Source,
        target: Destination,
        rank: int,
        ranks: int,
        itemsize: int,
        limit: int,
    ) -> None:
        """No rank sends or receives more than `limit` bytes in one bucket."""
        self._source, self._target, self._rank, self._itemsize, self._limit = source, target, rank, itemsize, limit
        self._ranks = ranks
        self.wanted = {weight.name: region for weight in weights if (region := target.share(weight, rank))}
        self.buckets = [Bucket(np.zeros((2, ranks), int))]
        # Most of a large model's tensors travel like many others, so each kind is worked out once.
        kinds: dict[Hashable, list[tuple[np.ndarray, list[Message], list[Message]]]] = {}
        for weight in self._in_turns(weights):
            kind = (replace(weight, name="", layer=0, expert=None), source.location(weight), target.location(weight))
            if kind not in kinds:
                kinds[kind] = list(self._slabs(weight.region, list(self._moves(weight)), weight.float32))
            for number, (load, *messages) in enumerate(kinds[kind], 1):
                if (self.buckets[-1].load + load).max() > limit:
                    self.buckets.append(Bucket(np.zeros_like(load)))
                self.buckets[-1].load += load
                sends, receives = (
                    [m._replace(region=replace(m.region, name=weight.name)) for m in ms] for ms in messages
                )
                self.buckets[-1].slabs.append(Slab(weight, sends, receives, number == len(kinds[kind])))

    def _in_turns(self, weights: Sequence[Weight]) -> Iterator[Weight]:
        """Stages and expert-parallel ranks take turns, so that all of them send in every bucket."""
        queues = defaultdict(list)
        for weight in weights:
            queues[self._source.location(weight)].append(weight)
        return filter(None, chain.from_iterable(zip_longest(*queues.values())))

    def _moves(self, weight: Weight) -> Iterator[tuple[int, int, TensorSlice]]:
        for receiver in range(self._ranks):
            if wanted := self._target.share(weight, receiver):
                for sender, held in self._source.sources(weight, receiver):
                    if common := wanted.overlap(held):
                        yield sender, receiver, common

    def _slabs(
        self, slab: TensorSlice, moves: list[tuple[int, int, TensorSlice]], float32: bool
    ) -> Iterator[tuple[np.ndarray, list[Message], list[Message]]]:
        """Halve a tensor until each part fits a bucket. With each part: every rank's load, and this rank's messages."""
        moves = [(sender, receiver, common) for sender, receiver, region in moves if (common := region.overlap(slab))]
        load, sends, receives = np.zeros((2, self._ranks), int), [], []
        for sender, receiver, region in moves:
            nbytes = 0 if sender == receiver else region.size * (4 if float32 else self._itemsize)
            nbytes += -nbytes % ALIGNMENT
            load[0, sender] += nbytes
            load[1, receiver] += nbytes
            if receiver == self._rank:
                receives.append(Message(sender, region, nbytes))
            elif sender == self._rank:
                sends.append(Message(receiver, region, nbytes))
        if load.max() <= self._limit or slab.size == 1:
            yield load, sends, receives
            return
        axis = next(axis for axis, length in enumerate(slab.shape) if length > 1)
        start, length = slab.offset[axis], slab.shape[axis]
        yield from self._slabs(slab.narrow(axis, start, start + length // 2), moves, float32)
        yield from self._slabs(slab.narrow(axis, start + length // 2, start + length), moves, float32)
