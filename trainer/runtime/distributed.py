"""Connects the ranks of a run, and provides the small control collectives, which always use gloo."""

import contextlib
import ipaddress
import os
import pickle
import socket
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import timedelta
from itertools import groupby
from typing import Any, Self, cast

import numpy as np
import psutil
import torch
import torch.distributed as dist

from trainer.core.attempt import Attempt

# Ranks may have good reason to wait a long time for each other. Hangs are left to the watchdog, which can name the rank
# that causes them.
TIMEOUT = timedelta(days=7)
BACKEND = "gloo"
UNUSED_TAG = 1  # no message is sent with it


def open_store(attempt: Attempt) -> Any:
    """Return this attempt's part of the store through which the ranks find each other. It waits for rank 0."""
    master = os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    port = int(os.environ.setdefault("MASTER_PORT", "0"))
    loopback = _is_loopback(master)
    _choose_interface(master, loopback)
    serves = attempt.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    listener = None
    if serves and loopback:  # torch would listen on every interface
        server = socket.create_server((master, port))
        port, listener = server.getsockname()[1], server.detach()
    store = dist.TCPStore(master, port, None, serves, TIMEOUT, wait_for_workers=False, master_listen_fd=listener)
    return dist.PrefixStore(f"trainer/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def own_address() -> str:
    """Return the address at which the other ranks reach this one. Call `open_store` first."""
    return os.environ["VLLM_HOST_IP"]


def connect(attempt: Attempt, backend: str, generators: int = 0, store: Any = None) -> Any:
    """Start torch's default process group, and return a client of its store. Collective over all ranks.

    vLLM and Megatron both treat the default group as the whole job. So the last `generators` ranks get a default group
    of their own, separate from that of the training ranks. `store` is the result of `open_store`, if that was called.
    """
    store = store or open_store(attempt)
    trainers = attempt.ranks - generators
    role, rank, size = (
        ("train", attempt.rank, trainers)
        if attempt.rank < trainers
        else ("rollout", attempt.rank - trainers, generators)
    )
    own = dist.PrefixStore(role, store)
    dist.init_process_group(backend, store=own, rank=rank, world_size=size, timeout=TIMEOUT)
    return dist.PrefixStore("monitor", store.clone())


def spanning(attempt: Attempt, backend: str, store: Any, name: Any) -> Any:
    """Return a group of all ranks, training and generating. Collective over all of them.

    This uses torch's internals, because it has no public way to include ranks outside the default group.
    """
    own, c10d = dist.PrefixStore(name, store.clone()), dist.distributed_c10d
    group: Any = c10d._new_process_group_helper(attempt.ranks, attempt.rank, [], backend, own, name, timeout=TIMEOUT)[0]
    shift = attempt.rank - dist.get_rank()
    c10d._world.pg_group_ranks[group] = {rank - shift: rank for rank in range(attempt.ranks)}
    return group


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _choose_interface(master: str, loopback: bool) -> None:
    """Make the back ends use the interface that leads to the master.

    By default, gloo would use whichever address the host's name resolves to.
    """
    family, _, _, _, target = socket.getaddrinfo(master, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # only looks up the route: nothing is sent
        address = probe.getsockname()[0]
    os.environ["VLLM_HOST_IP"] = address
    if loopback:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if loopback or not _is_loopback(address):
        for name, entries in psutil.net_if_addrs().items():
            if any(entry.address == address for entry in entries):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


class ControlGroup:
    """A gloo group for small control messages. Its methods are collective, and it is not thread-safe.

    By default it has the ranks of the default process group. `entering` is called at the start of each collective.
    """

    def __init__(self, entering: Callable[[], None] = lambda: None, group: Any = None) -> None:
        group = group or dist.new_group(backend=BACKEND, timeout=TIMEOUT)
        self._group, self._entering = cast(dist.ProcessGroup, group), entering
        self.members = dist.get_process_group_ranks(self._group)
        self.rank, self.size = dist.get_rank(self._group), len(self.members)

    def sibling(self) -> Self:
        """Return a new group of the same ranks, for use in another thread."""
        return type(self)()

    def divided(self, key: Callable[[int], int]) -> Self:
        """Split the group by the `key` of each rank, and return the subgroup that this rank is in."""
        subgroups = [list(ranks) for _, ranks in groupby(sorted(range(self.size), key=key), key)]
        if len(subgroups) == 1:
            return self
        return type(self)(self._entering, dist.new_subgroups_by_enumeration(subgroups, TIMEOUT, BACKEND)[0])

    def disconnect(self) -> None:
        """Close this rank's connections, so that the others' collectives fail instead of waiting. Not collective."""
        # gloo has no abort, but it closes all of a group's connections when an operation times out.
        with contextlib.suppress(RuntimeError):
            other = (self.rank + 1) % self.size
            if other != self.rank:
                work = dist.irecv(torch.zeros(1, device="cpu"), group=self._group, group_src=other, tag=UNUSED_TAG)
                cast(dist.Work, work).wait(timedelta(milliseconds=1))

    def sum(self, values: Sequence[float]) -> list[float]:
        """Return the element-wise sum over the ranks, in float64."""
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, values: Sequence[float]) -> list[float]:
        """Return the element-wise maximum over the ranks, in float64."""
        return self._reduce(values, dist.ReduceOp.MAX)

    def max_of_array(self, values: np.ndarray) -> np.ndarray:
        """Return the element-wise maximum over the ranks, in the array's own type."""
        self._entering()
        tensor = torch.tensor(values, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._group)
        return tensor.numpy()

    def sum_by_name(self, values: Mapping[str, float]) -> dict[str, float]:
        """Return each name's sum over the ranks. The names are gathered only if they differ between ranks."""
        names = sorted(values)
        digest = zlib.crc32(repr(names).encode())
        highest, negated_lowest = self.max([digest, -digest])
        if highest != -negated_lowest:
            names = sorted(set().union(*self.all_gather(names)))
        return dict(zip(names, self.sum([values.get(name, 0.0) for name in names]), strict=True))

    def flagged(self, own: Collection[int], count: int) -> list[int]:
        """Return the sorted union of every rank's `own`, which are indices below `count`."""
        if not self.any(bool(own))[0]:
            return []
        flags = torch.zeros(count, dtype=torch.uint8, device="cpu")
        flags[list(own)] = 1
        dist.all_reduce(flags, dist.ReduceOp.MAX, group=self._group)
        return flags.nonzero()[:, 0].tolist()

    def swap(self, sent: Mapping[int, Sequence[Sequence[float]]], counts: Mapping[int, int]) -> dict[int, Any]:
        """Send rows of numbers to the ranks in `sent`, and return the rows that those ranks send back.

        `counts` gives the number of rows to expect from each. They have the same width as the rows sent to it.
        """
        self._entering()
        outgoing = {rank: torch.tensor(rows, dtype=torch.float64, device="cpu") for rank, rows in sent.items()}
        incoming = {rank: rows.new_zeros(counts[rank], rows.shape[1]) for rank, rows in outgoing.items()}
        self._send_and_receive(outgoing, incoming)
        return {rank: rows.tolist() for rank, rows in incoming.items()}

    def any(self, *flags: bool) -> list[bool]:
        """Return, for each flag, whether it is set on any rank."""
        return [value > 0 for value in self.max(flags)]

    def barrier(self) -> None:
        self.any(False)

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value on rank 0, and an empty list on the other ranks."""
        self._entering()
        values = [None] * self.size if self.rank == 0 else None
        dist.gather_object(value, values, group=self._group, group_dst=0)
        return values or []

    def all_gather[T](self, value: T) -> list[T]:
        self._entering()
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def exchange[T](self, send_lists: Sequence[list[T]]) -> list[T]:
        """Send `send_lists[r]` to each rank r, and return the items received, concatenated in rank order."""
        self._entering()
        packed = [pickle.dumps(items) for items in send_lists]
        sent = torch.tensor([len(data) for data in packed])
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self._group)
        outbox = torch.frombuffer(bytearray().join(packed), dtype=torch.uint8)
        inbox = outbox.new_empty(int(received.sum()))
        dist.all_to_all_single(inbox, outbox, received.tolist(), sent.tolist(), group=self._group)
        return [item for data in inbox.split(received.tolist()) for item in pickle.loads(data.numpy().data)]

    def exchange_with[T](self, send_lists: Mapping[int, list[T]]) -> list[T]:
        """Like `exchange`, but only with some ranks, each of which must list this one too. The order is not defined."""
        packed = {rank: pickle.dumps(items) for rank, items in send_lists.items() if rank != self.rank}
        sizes = self.swap({rank: [[len(data)]] for rank, data in packed.items()}, dict.fromkeys(packed, 1))
        outgoing = {rank: torch.frombuffer(bytearray(data), dtype=torch.uint8) for rank, data in packed.items()}
        incoming = {rank: data.new_empty(int(sizes[rank][0][0])) for rank, data in outgoing.items()}
        self._send_and_receive(outgoing, incoming)
        received = [item for data in incoming.values() for item in pickle.loads(data.numpy().data)]
        return [*send_lists.get(self.rank, ()), *received]

    def broadcast[T](self, value: T, source: int = 0) -> T:
        self._entering()
        objects = [value]
        dist.broadcast_object_list(objects, group=self._group, group_src=source)
        return objects[0]

    def _send_and_receive(self, outgoing: Mapping[int, torch.Tensor], incoming: Mapping[int, torch.Tensor]) -> None:
        works = [dist.irecv(tensor, group=self._group, group_src=rank) for rank, tensor in incoming.items()]
        works += [dist.isend(tensor, group=self._group, group_dst=rank) for rank, tensor in outgoing.items()]
        for work in filter(None, works):
            work.wait()

    def _reduce(self, values: Sequence[float], operation: Any) -> list[float]:
        self._entering()
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(tensor, operation, group=self._group)
        return tensor.tolist()
