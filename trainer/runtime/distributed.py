"""The ranks of a run, and their small control collectives, which always go over gloo."""

import ipaddress
import os
import pickle
import socket
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import timedelta
from itertools import groupby
from typing import Any, Self, cast

import psutil
import torch
import torch.distributed as dist

from trainer.core.attempt import Attempt

# Ranks may rightly wait long for each other. Hangs are the watchdog's business, which can name the culprit.
TIMEOUT = timedelta(days=7)
BACKEND = "gloo"


def connect(attempt: Attempt, backend: str, generators: int = 0) -> Any:
    """Start torch's default process group. Returns a client of its store.

    Both engines take that group for the whole job, so the last `generators` ranks get one of their own.
    """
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
    prefix = f"trainer/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    trainers = attempt.ranks - generators
    side, rank, size = (
        ("train", attempt.rank, trainers)
        if attempt.rank < trainers
        else ("rollout", attempt.rank - trainers, generators)
    )
    own = dist.PrefixStore(f"{prefix}/{side}", store)
    dist.init_process_group(backend, store=own, rank=rank, world_size=size, timeout=TIMEOUT)
    return dist.PrefixStore(f"{prefix}/monitor", store.clone())


def spanning(attempt: Attempt, backend: str, store: Any, name: Any) -> Any:
    """A group over the ranks of both sides. torch has no public way to reach beyond the default group."""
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
    """Use the interface that leads to the master. Gloo would take whatever the host's name resolves to."""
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
    """A gloo group, by default over all ranks of this side. One thread at a time may use it."""

    def __init__(self, entering: Callable[[], None] = lambda: None, group: Any = None) -> None:
        group = group or dist.new_group(backend=BACKEND, timeout=TIMEOUT)
        self._group, self._entering = cast(dist.ProcessGroup, group), entering
        self.members = dist.get_process_group_ranks(self._group)
        self.rank, self.size = dist.get_rank(self._group), len(self.members)

    def sibling(self) -> Self:
        """The same ranks, for another thread."""
        return type(self)()

    def divided(self, team: Callable[[int], int]) -> Self:
        teams = [list(ranks) for _, ranks in groupby(sorted(range(self.size), key=team), team)]
        if len(teams) == 1:
            return self
        return type(self)(self._entering, dist.new_subgroups_by_enumeration(teams, TIMEOUT, BACKEND)[0])

    def sum(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.MAX)

    def sum_by_name(self, values: Mapping[str, float]) -> dict[str, float]:
        """Names are gathered only if the ranks' differ."""
        names = sorted(values)
        digest = zlib.crc32(repr(names).encode())
        highest, least = self.max([digest, -digest])
        if highest != -least:
            names = sorted(set().union(*self.all_gather(names)))
        return dict(zip(names, self.sum([values.get(name, 0.0) for name in names]), strict=True))

    def flagged(self, own: Collection[int], count: int) -> list[int]:
        """The numbers below `count` that any rank gives."""
        if not self.any(bool(own))[0]:
            return []
        flags = torch.zeros(count, dtype=torch.uint8, device="cpu")
        flags[list(own)] = 1
        dist.all_reduce(flags, dist.ReduceOp.MAX, group=self._group)
        return flags.nonzero()[:, 0].tolist()

    def swap(self, sent: Mapping[int, Sequence[Sequence[float]]], counts: Mapping[int, int]) -> dict[int, Any]:
        """Send rows of numbers to some ranks, and receive `counts` rows as wide from the same."""
        self._entering()
        outgoing = {rank: torch.tensor(rows, dtype=torch.float64, device="cpu") for rank, rows in sent.items()}
        incoming = {rank: rows.new_zeros(counts[rank], rows.shape[1]) for rank, rows in outgoing.items()}
        works = [dist.irecv(rows, group=self._group, group_src=rank) for rank, rows in incoming.items()]
        works += [dist.isend(rows, group=self._group, group_dst=rank) for rank, rows in outgoing.items()]
        for work in filter(None, works):
            work.wait()
        return {rank: rows.tolist() for rank, rows in incoming.items()}

    def any(self, *flags: bool) -> list[bool]:
        return [value > 0 for value in self.max(flags)]

    def barrier(self) -> None:
        self.any(False)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value on rank 0; an empty list elsewhere."""
        self._entering()
        values = [None] * self.size if self.rank == 0 else None
        dist.gather_object(value, values, group=self._group, group_dst=0)
        return values or []

    def all_gather[T](self, value: T) -> list[T]:
        self._entering()
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def exchange[T](self, parcels: Sequence[list[T]]) -> list[T]:
        """Send one parcel to each rank. Returns the content of those that were sent here."""
        self._entering()
        packed = [pickle.dumps(parcel) for parcel in parcels]
        sent = torch.tensor([len(parcel) for parcel in packed])
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self._group)
        outbox = torch.frombuffer(bytearray().join(packed), dtype=torch.uint8)
        inbox = outbox.new_empty(int(received.sum()))
        dist.all_to_all_single(inbox, outbox, received.tolist(), sent.tolist(), group=self._group)
        return [item for parcel in inbox.split(received.tolist()) for item in pickle.loads(parcel.numpy().data)]

    def broadcast[T](self, value: T, source: int = 0) -> T:
        self._entering()
        box = [value]
        dist.broadcast_object_list(box, group=self._group, group_src=source)
        return box[0]

    def _reduce(self, values: Sequence[float], operation: Any) -> list[float]:
        self._entering()
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(tensor, operation, group=self._group)
        return tensor.tolist()
