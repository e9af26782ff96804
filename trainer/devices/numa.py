"""Chooses the CPUs on which a rank runs, so that its pinned memory is near its GPU."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import psutil

from trainer.core.files import read_text

SYSFS = Path("/sys")


def bind(gpus: Sequence[str], local_rank: int, sysfs: Path = SYSFS) -> None:
    """Move this rank, with its threads and child processes, to CPUs near its GPU. Services keep their CPUs.

    `gpus` holds the PCI address of each local rank's GPU. The batch script sets RL_DIVIDE_CPUS when it has told srun
    not to bind the ranks, so that all ranks of a node start with the same CPUs.
    """
    allowed = os.sched_getaffinity(0)
    if os.environ.get("RL_DIVIDE_CPUS"):
        cpus = divide_cpus(gpus, allowed, int(os.environ["RL_CPUS"]), sysfs)[local_rank]
    else:
        cpus = choose_cpus(gpus[local_rank], local_rank, len(gpus), allowed, sysfs)
    for process in _without_services(psutil.Process()):
        with contextlib.suppress(psutil.Error):
            for thread in process.threads():
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, cpus)


def _without_services(rank: psutil.Process) -> list[psutil.Process]:
    """Return the rank and its descendants, except for the services' keepers and all below them."""
    processes = [rank]
    for child in rank.children():
        with contextlib.suppress(psutil.Error):
            if "trainer.services.keeper" not in child.cmdline():
                processes += [child, *child.children(recursive=True)]
    return processes


def divide_cpus(gpus: Sequence[str], allowed: set[int], wanted: int, sysfs: Path = SYSFS) -> list[set[int]]:
    """Divide the `allowed` CPUs among a node's ranks, and return each rank's share.

    The ranks whose GPUs are on one NUMA node divide its CPUs. A rank that would get fewer than `wanted` that way is
    filled up from the nearest other nodes, because a job on part of a node may have few CPUs near its GPUs.
    """
    nodes = _nodes(sysfs)
    wanted = min(wanted, len(allowed) // len(gpus))
    if not nodes or not wanted:
        return [allowed] * len(gpus)
    free = {node: sorted(cpus & allowed, key=lambda cpu: (_core(cpu, sysfs), cpu)) for node, cpus in nodes.items()}
    homes = [_home(gpu, rank, len(gpus), nodes, sysfs) for rank, gpu in enumerate(gpus)]
    shares: list[set[int]] = [set() for _ in gpus]

    def take(rank: int, node: int, count: int) -> None:
        shares[rank].update(free[node][:count])
        del free[node][:count]

    def even_share(rank: int) -> int:
        return len(free[homes[rank]]) // homes[rank:].count(homes[rank])

    for rank, home in enumerate(homes):
        take(rank, home, min(wanted, even_share(rank)))
    for rank, home in enumerate(homes):
        distances = _distances(home, sysfs)
        for node in sorted(nodes, key=lambda node: distances.get(node, 0)):
            take(rank, node, wanted - len(shares[rank]))
    for rank, home in enumerate(homes):
        take(rank, home, even_share(rank))
    return [share or allowed for share in shares]


def choose_cpus(gpu: str, local_rank: int, local_ranks: int, allowed: set[int], sysfs: Path = SYSFS) -> set[int]:
    """Return the allowed CPUs of the NUMA node nearest to the GPU at PCI address `gpu`.

    This is for a rank that does not know the other ranks' CPUs. A rank that is already bound to other CPUs keeps them.
    """
    if not (nodes := _nodes(sysfs)):
        return allowed
    near = nodes[_home(gpu, local_rank, local_ranks, nodes, sysfs)]
    machine = sum(map(len, nodes.values()))
    share = min(len(allowed), machine // local_ranks, len(near))
    return near & allowed if len(near & allowed) >= max(share, 1) else allowed


def _node_numbers(sysfs: Path) -> list[int]:
    return sorted(int(folder.name[4:]) for folder in (sysfs / "devices/system/node").glob("node[0-9]*"))


def _nodes(sysfs: Path) -> dict[int, set[int]]:
    """Return the CPUs of each NUMA node that has any. On GB200 each GPU's memory is a node without CPUs."""
    lists = {node: read_text(sysfs / f"devices/system/node/node{node}/cpulist") for node in _node_numbers(sysfs)}
    return {node: cpus for node, text in lists.items() if (cpus := _cpu_list(text))}


def _home(gpu: str, local_rank: int, local_ranks: int, nodes: dict[int, set[int]], sysfs: Path) -> int:
    """Return the GPU's NUMA node. If the kernel reports none that has CPUs, assume that the GPUs are in order."""
    reported = int(read_text(sysfs / "bus/pci/devices" / gpu / "numa_node").strip() or -1)
    return reported if reported in nodes else list(nodes)[local_rank * len(nodes) // local_ranks]


def _distances(node: int, sysfs: Path) -> dict[int, int]:
    distances = read_text(sysfs / f"devices/system/node/node{node}/distance").split()
    return dict(zip(_node_numbers(sysfs), map(int, distances), strict=False))


def _core(cpu: int, sysfs: Path) -> int:
    """Return the lowest CPU of the same core, so that a core's hardware threads go to one rank."""
    return min(_cpu_list(read_text(sysfs / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")), default=cpu)


def _cpu_list(text: str) -> set[int]:
    spans = [span.split("-") for span in text.strip().split(",") if span]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
