"""Plans how weights move from the ranks that hold them to the ranks that need them. It does not import torch.

Every rank computes its own part of the same plan, so planning needs no communication.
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
    """The layout that weights are sent from."""

    def sources(self, weight: Weight, rank: int) -> list[tuple[int, TensorSlice]]:
        """Return the ranks nearest to `rank` that together hold one full copy of the weight, with their slices."""

    def location(self, weight: Weight) -> Hashable:
        """Return a key that is equal for weights of one shape that the same ranks hold."""


class Destination(Protocol):
    """The layout that weights are sent to."""

    def shares(self, weight: Weight, rank: int) -> list[TensorSlice]:
        """Return the slices of the weight that this rank needs."""

    def location(self, weight: Weight) -> Hashable:
        """Return a key that is equal for weights of one shape that the same ranks need."""


class Message(NamedTuple):
    """A slice that this rank sends to a peer, or receives from it."""

    peer: int
    region: TensorSlice
    nbytes: int  # its size in the bucket, which is 0 for a slice that the rank already holds


@dataclass(frozen=True)
class Slab:
    """A weight, or a part of one that is too large for a bucket, with this rank's messages for it."""

    weight: Weight
    sends: list[Message]
    receives: list[Message]
    last: bool  # whether it completes its weight


@dataclass
class Bucket:
    """The slabs that are exchanged in one all-to-all."""

    load: np.ndarray  # [2, ranks]: the bytes that each rank sends and receives
    slabs: list[Slab] = field(default_factory=list)

    def order_by_layer(self) -> None:
        """Put each layer's weights together, because vLLM's loaders start afresh whenever the layer changes.

        The first and the last weight stay in place, since they may be continued from or in another bucket.
        """
        if self.slabs:
            ends = {self.slabs[-1].weight.name: 1, self.slabs[0].weight.name: -1}
            self.slabs.sort(key=lambda slab: (ends.get(slab.weight.name, 0), slab.weight.layer, slab.weight.routed))


class Route:
    """One rank's plan for a transfer: the slices that it needs, and its messages in each bucket."""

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
        self.wanted = {weight.name: regions for weight in weights if (regions := target.shares(weight, rank))}
        self.buckets = [Bucket(np.zeros((2, ranks), int))]
        # Many of a large model's tensors have the same shape and the same ranks, so each such kind is planned once.
        kinds: dict[Hashable, list[tuple[np.ndarray, list[Message], list[Message]]]] = {}
        for weight in self._interleaved(weights):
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
        for bucket in self.buckets:
            bucket.order_by_layer()

    def _interleaved(self, weights: Sequence[Weight]) -> Iterator[Weight]:
        """Interleave the weights of pipeline stages and expert-parallel ranks, so that all send in every bucket."""
        queues = defaultdict(list)
        for weight in weights:
            queues[self._source.location(weight)].append(weight)
        return filter(None, chain.from_iterable(zip_longest(*queues.values())))

    def _moves(self, weight: Weight) -> Iterator[tuple[int, int, TensorSlice]]:
        """Yield the sender, the receiver and the slice of each message for a weight, over all ranks."""
        for receiver in range(self._ranks):
            for wanted in self._target.shares(weight, receiver):
                for sender, held in self._source.sources(weight, receiver):
                    if common := wanted.overlap(held):
                        yield sender, receiver, common

    def _slabs(
        self, slab: TensorSlice, moves: list[tuple[int, int, TensorSlice]], float32: bool
    ) -> Iterator[tuple[np.ndarray, list[Message], list[Message]]]:
        """Halve a tensor until each part fits a bucket. Yield every rank's load and this rank's messages per part."""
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
