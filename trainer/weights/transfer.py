"""Streams weights along a route, one bucket at a time."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.core.errors import MismatchError
from trainer.devices import Device
from trainer.models.slices import TensorSlice
from trainer.models.weights import Weight
from trainer.weights.route import Bucket, Destination, Message, Route, Source


@dataclass(frozen=True)
class Shifted:
    """A destination whose ranks follow `first` others."""

    target: Destination
    first: int

    def share(self, weight: Weight, rank: int) -> TensorSlice | None:
        return self.target.share(weight, rank - self.first) if rank >= self.first else None

    def location(self, weight: Weight) -> Hashable:
        return self.target.location(weight)


class Transfer:
    def __init__(
        self,
        weights: Sequence[Weight],
        source: Source,
        target: Destination,
        device: Device,
        bucket_mib: float,
        group: Any = None,
    ) -> None:
        self._device, self._group = device, group
        rank, ranks = (group.rank(), group.size()) if group else (dist.get_rank(), dist.get_world_size())
        self.route = Route(weights, source, target, rank, ranks, device.dtype.itemsize, int(bucket_mib * 2**20))

    def stream(self, read: Any, heartbeat: Callable[[], None]) -> Iterator[tuple[str, Tensor]]:
        """Each tensor that this rank wants, valid until the next. All ranks must read their streams to the end.

        `read` gives a box that this rank holds. vLLM's loaders cut their share out of a tensor of full shape. Only that
        share is sent; the rest is NaN.
        """
        whole, filled = None, 0
        for bucket in self.route.buckets:
            inbox = self._exchange(bucket, read)
            for slab in bucket.slabs:
                weight, wanted = slab.weight, self.route.wanted.get(slab.weight.name)
                for message in slab.receives:
                    region = message.region
                    values = self._view(inbox[message.peer], message, weight) if message.nbytes else read(region)
                    inbox[message.peer] = inbox[message.peer][message.nbytes :]
                    if region.shape == weight.shape:
                        whole = values
                    else:
                        whole = self._blank(weight) if whole is None else whole
                        whole[region.index()] = values
                    filled += region.size
                if slab.last and wanted:
                    if filled != wanted.size:
                        raise MismatchError(f"the trainer gave {filled} of {wanted.size} elements of {weight.name}")
                    yield weight.name, self._blank(weight) if whole is None else whole
                    whole, filled = None, 0
                    heartbeat()
            inbox = values = None  # type: ignore[assignment]  # freed before the next bucket is made
            heartbeat()

    def _exchange(self, bucket: Bucket, read: Callable[[TensorSlice], Tensor]) -> list[Tensor]:
        """The bytes from each rank."""
        sent, received = ([0] * bucket.load.shape[1] for _ in range(2))
        for slab in bucket.slabs:
            for sizes, messages in ((sent, slab.sends), (received, slab.receives)):
                for message in messages:
                    sizes[message.peer] += message.nbytes
        outbox, inbox = (self._empty(sum(sizes)) for sizes in (sent, received))
        starts = [0, *accumulate(sent)]
        for slab in bucket.slabs:
            for message in slab.sends:
                self._view(outbox[starts[message.peer] :], message, slab.weight).copy_(read(message.region))
                starts[message.peer] += message.nbytes
        if bucket.load.any():
            dist.all_to_all_single(inbox, outbox, received, sent, self._group)
        return list(inbox.split(received))

    def _dtype(self, weight: Weight) -> torch.dtype:
        return torch.float32 if weight.float32 else self._device.dtype

    def _view(self, buffer: Tensor, message: Message, weight: Weight) -> Tensor:
        dtype = self._dtype(weight)
        return buffer[: message.region.size * dtype.itemsize].view(dtype).view(message.region.shape)

    def _empty(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self._device.torch_device)

    def _blank(self, weight: Weight) -> Tensor:
        return torch.full(weight.shape, torch.nan, dtype=self._dtype(weight), device=self._device.torch_device)


def complete(tensors: Iterable[tuple[str, Tensor]], expected: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    """Pass tensors on, and insist on each expected one exactly once: vLLM does not miss a part of a fused parameter."""
    missing = dict.fromkeys(expected, True)
    for name, tensor in tensors:
        if not missing.pop(name, False):
            raise MismatchError(f"the trainer gave an unknown or repeated tensor: {name}")
        yield name, tensor
    if missing:
        raise MismatchError(f"the trainer left out {len(missing)} tensor(s): {', '.join(list(missing)[:5])}")
