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
    """A destination whose ranks begin at `first`, after those of the source."""

    target: Destination
    first: int

    def shares(self, weight: Weight, rank: int) -> list[TensorSlice]:
        return self.target.shares(weight, rank - self.first) if rank >= self.first else []

    def location(self, weight: Weight) -> Hashable:
        return self.target.location(weight)


class Transfer:
    """Moves weights from one parallel layout to another, for the weight sync and the export."""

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
        """Yield the name and values of each tensor that this rank needs. Each is valid until the next is yielded.

        Collective: every rank must consume its stream to the end. `read` returns a slice that this rank holds. The
        tensors have their full shape, because vLLM's loaders take their shard from such a tensor. Only that shard is
        sent, and the rest is NaN.
        """
        full, filled = None, 0
        for bucket in self.route.buckets:
            inbox = self._exchange(bucket, read)
            for slab in bucket.slabs:
                weight, wanted = slab.weight, self.route.wanted.get(slab.weight.name)
                for message in slab.receives:
                    region = message.region
                    values = self._view(inbox[message.peer], message, weight) if message.nbytes else read(region)
                    inbox[message.peer] = inbox[message.peer][message.nbytes :]
                    if region.shape == weight.shape:
                        full = values
                    else:
                        full = self._blank(weight) if full is None else full
                        full[region.index()] = values
                    filled += region.size
                if slab.last and wanted:
                    if filled != (size := sum(region.size for region in wanted)):
                        raise MismatchError(f"the trainer gave {filled} of {size} elements of {weight.name}")
                    yield weight.name, self._blank(weight) if full is None else full
                    full, filled = None, 0
                    heartbeat()
            inbox = values = None  # type: ignore[assignment]  # freed before the next bucket is made
            heartbeat()

    def _exchange(self, bucket: Bucket, read: Callable[[TensorSlice], Tensor]) -> list[Tensor]:
        """Send and receive one bucket, and return the bytes from each rank. Collective."""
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
    """Yield the tensors, and check that each expected name comes exactly once.

    vLLM itself does not notice when one part of a fused parameter is missing.
    """
    missing = dict.fromkeys(expected, True)
    for name, tensor in tensors:
        if not missing.pop(name, False):
            raise MismatchError(f"the trainer gave an unknown or repeated tensor: {name}")
        yield name, tensor
    if missing:
        raise MismatchError(f"the trainer left out {len(missing)} tensor(s): {', '.join(list(missing)[:5])}")
