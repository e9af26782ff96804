"""The ranks of a run, and their small control collectives, which always go over gloo."""

import ipaddress
import os
import pickle
import socket
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Self, cast

import psutil
import torch
import torch.distributed as dist

from trainer.control.attempt import Attempt

# Ranks may rightly wait long for each other. Hangs are the watchdog's business, which can name the culprit.
PATIENCE = timedelta(days=7)


def connect(attempt: Attempt, backend: str) -> Any:
    """Start torch's default process group. Returns a client of its store."""
    master = os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    port = int(os.environ.setdefault("MASTER_PORT", "0"))
    loopback = _is_loopback(master)
    _choose_interface(master, loopback)
    serves = attempt.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    listener = None
    if serves and loopback:  # torch would listen on every interface
        server = socket.create_server((master, port))
        port, listener = server.getsockname()[1], server.detach()
    store = dist.TCPStore(master, port, None, serves, PATIENCE, wait_for_workers=False, master_listen_fd=listener)
    prefix = f"trainer/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    dist.init_process_group(
        backend, store=dist.PrefixStore(prefix, store), rank=attempt.rank, world_size=attempt.ranks, timeout=PATIENCE
    )
    return dist.PrefixStore(f"{prefix}/monitor", store.clone())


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


class World:
    """A gloo group over all ranks. One thread at a time may use it."""

    def __init__(self, entering: Callable[[], None] = lambda: None) -> None:
        self._group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=PATIENCE))
        self._entering = entering
        self.rank = dist.get_rank(self._group)
        self.size = dist.get_world_size(self._group)

    def sibling(self) -> Self:
        """The same ranks, for another thread."""
        return type(self)()

    def sum(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.MAX)

    def sum_by_name(self, values: Mapping[str, float]) -> dict[str, float]:
        names = sorted(values)
        return dict(zip(names, self.sum([values[name] for name in names]), strict=True))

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

    def broadcast[T](self, value: T) -> T:
        """Rank 0's value."""
        self._entering()
        box = [value]
        dist.broadcast_object_list(box, group=self._group, group_src=0)
        return box[0]

    def _reduce(self, values: Sequence[float], operation: Any) -> list[float]:
        self._entering()
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(tensor, operation, group=self._group)
        return tensor.tolist()
