"""The speeds that the time estimate assumes for a GPU and its links. None of them was measured with this project."""

import math
from dataclasses import dataclass, replace
from typing import Self

from launcher.config.profiles import Profile
from launcher.jobs.cuda_queues import BLACKWELL
from launcher.jobs.layout import Layout


@dataclass(frozen=True)
class Speeds:
    """What one rank reaches in practice, in FLOPs or bytes per second. Latencies are in seconds."""

    name: str
    matmul: float
    experts_share: float  # the speed of grouped matrix products, relative to `matmul`
    attention_share: float  # likewise, that of the attention kernel
    memory: float
    nvlink: float
    network: float
    host_link: float
    host_memory: float = 10e9  # a rank's share of its node's memory bandwidth
    nvlink_latency: float = 5e-6  # of a collective, for each doubling of its ranks
    network_latency: float = 15e-6
    kernel: float = 4e-6  # the least that a kernel takes in a CUDA graph
    launch: float = 10e-6  # what Python takes to issue one operator
    # Every term of the time is multiplied by this, so it has no effect on which layout is fastest. It is the only
    # number that was fitted: the median ratio to NeMo RL's published speeds, which `benchmarks/plan.py` prints.
    slowdown: float = 1.7


HOPPER_SPEEDS = Speeds("H100", 700e12, 0.71, 0.76, memory=2.7e12, nvlink=330e9, network=40e9, host_link=25e9)
BLACKWELL_SPEEDS = Speeds("GB200", 1550e12, 0.61, 0.71, memory=6.5e12, nvlink=650e9, network=40e9, host_link=100e9)
# Two cores in float32. Collectives go through sockets, and nothing is offloaded.
CPU_SPEEDS = replace(
    Speeds("CPU", 0.1e12, 0.5, 0.25, memory=10e9, nvlink=1e9, network=1e9, host_link=math.inf),
    nvlink_latency=1e-3,
    network_latency=1e-3,
    launch=50e-6,
    slowdown=1,
)
# The field that each key of `cluster.rates` replaces, and the key's unit.
PROFILE_RATES = {
    "matmul_tflops": ("matmul", 1e12),
    "memory_gb_per_second": ("memory", 1e9),
    "nvlink_gb_per_second": ("nvlink", 1e9),
    "network_gb_per_second": ("network", 1e9),
    "host_gb_per_second": ("host_link", 1e9),
    "slowdown": ("slowdown", 1),
}


@dataclass(frozen=True)
class Hardware:
    """The speeds of a job's ranks, and which of them share an NVLink domain."""

    speeds: Speeds
    domain: int  # this many adjacent ranks are sure to share one

    @classmethod
    def of(cls, cluster: Profile, layout: Layout) -> Self:
        speeds = BLACKWELL_SPEEDS if (cluster.compute_capability or 0) >= BLACKWELL else HOPPER_SPEEDS
        speeds = speeds if layout.device == "cuda" else CPU_SPEEDS
        for key, value in cluster.rates.model_dump(exclude_none=True).items():
            field, unit = PROFILE_RATES[key]
            speeds = replace(speeds, **{field: value * unit})
        return cls(speeds, layout.tasks_per_node * layout.nvlink_nodes)

    def group(self, size: int, stride: int, ranks: int) -> "Group":
        """Return a group of `size` ranks that are `stride` apart, among a side of the job that has `ranks`."""
        if ranks <= self.domain:
            return Group(self.speeds, size, size)
        return Group(self.speeds, size, 1 if self.domain % stride else math.gcd(size, self.domain // stride))


@dataclass(frozen=True)
class Group:
    """Ranks that communicate with each other, of which `near` share each NVLink domain. Its methods return seconds."""

    speeds: Speeds
    size: int
    near: int

    @property
    def latency(self) -> float:
        inside, across = math.log2(self.near), math.log2(self.size / self.near)
        return self.speeds.nvlink_latency * (inside + (inside > 0)) + self.speeds.network_latency * (
            across + (across > 0)
        )

    def gather(self, size: float) -> float:
        """Return the time of an all-gather or a reduce-scatter of a tensor that has `size` bytes in full.

        The ranks of a domain share the traffic to other domains, each over its own network link.
        """
        inside, across = 1 - 1 / self.near, (1 - self.near / self.size) / self.near
        return self.latency + size * (inside / self.speeds.nvlink + across / self.speeds.network)

    def all_reduce(self, size: float) -> float:
        return 2 * self.gather(size) - self.latency

    def all_to_all(self, size: float) -> float:
        """Return the time in which every rank spreads `size` bytes evenly over the group."""
        inside, across = (self.near - 1) / self.size, 1 - self.near / self.size
        return self.latency + size * max(inside / self.speeds.nvlink, across / self.speeds.network)
