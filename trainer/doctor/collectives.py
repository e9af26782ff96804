"""Times all-reduces, over all ranks and between the nodes of each rack, and checks their sums."""

import os
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from trainer.core.attempt import Attempt
from trainer.devices.probes import Probe
from trainer.records.findings import Finding, failed, not_applicable, passed
from trainer.runtime import distributed

ROUNDS = 5
REMEDY = (
    "see the log with cluster.env.NCCL_DEBUG=INFO, and check NCCL_SOCKET_IFNAME, GLOO_SOCKET_IFNAME and NCCL_IB_HCA; "
    "if it mentions NVLS, set cluster.env.NCCL_NVLS_ENABLE=2"
)
NVLINK_REMEDY = (
    "check that the nodes run the IMEX service and that the job sees /dev/nvidia-caps-imex-channels, and look for "
    "MNNVL in the log with cluster.env.NCCL_DEBUG=INFO"
)


@dataclass(frozen=True)
class RankLocation:
    """Where in the cluster a rank runs."""

    node: str
    local_rank: int
    rack: str  # empty if the scheduler does not say


class Collectives:
    """The checks of the network. All ranks must run them together, beginning with `all_ranks`."""

    def __init__(self, attempt: Attempt, probe: Probe, has_racks: bool) -> None:
        self._attempt, self._probe, self._has_racks = attempt, probe, has_racks
        self._locations = [RankLocation(attempt.node, attempt.local_rank, os.environ.get("RL_RACK", ""))]

    def all_ranks(self) -> Finding:
        """Connect the ranks, and check the sum and the speed of an all-reduce over all of them."""
        if self._attempt.ranks == 1:
            return not_applicable("there is only one rank; give gpus=2 or nodes=2")
        distributed.connect(self._attempt, self._probe.backend)
        wrong, seconds = self._all_reduce(None, range(self._attempt.ranks))
        self._world = distributed.ControlGroup()
        self._locations = self._world.all_gather(self._locations[0])
        anywhere_wrong, slowest = self._world.max([wrong, seconds])
        return judge(self._probe, self._attempt.ranks, slowest, bool(anywhere_wrong))

    def nvlink(self) -> Finding:
        """Time all-reduces in groups that have one rank from each node of a rack.

        In such a group, the NVLink inside a node cannot hide a slow link between nodes.
        """
        if reason := self._why_racks_are_not_checked():
            return not_applicable(reason)
        groups = defaultdict(list)
        for rank, location in enumerate(self._locations):
            groups[location.rack, location.local_rank].append(rank)
        if not (subgroups := [ranks for ranks in groups.values() if len(ranks) > 1]):
            return not_applicable("no two of the job's nodes share a rack; give nodes=4")
        group, _ = dist.new_subgroups_by_enumeration(subgroups, distributed.TIMEOUT)
        own = next((ranks for ranks in subgroups if self._attempt.rank in ranks), None)
        measured = None
        if own:
            wrong, seconds = self._all_reduce(group, own)
            measured = (not wrong, bus_bandwidth(self._probe, len(own), seconds), self._locations[own[0]].rack)
        right, bandwidth, rack = min(filter(None, self._world.all_gather(measured)))
        return judge_nvlink(self._probe, rack, bandwidth, not right)

    def racks(self) -> Finding:
        """Report whether the all-reduce over all ranks, which has passed, went through the network between racks."""
        if reason := self._why_racks_are_not_checked():
            return not_applicable(reason)
        racks = sorted({location.rack for location in self._locations})
        if len(racks) == 1:
            return not_applicable(f"all nodes are in {racks[0]}, so the network between racks was not tried")
        return passed(f"the all-reduce over all ranks crossed {', '.join(racks)}")

    def _why_racks_are_not_checked(self) -> str:
        if not self._has_racks:
            return "the profile has no nodes_per_rack"
        if len({location.node for location in self._locations}) == 1:
            return "there is only one node; give nodes=4"
        if not all(location.rack for location in self._locations):
            return "Slurm names no racks (it has no block topology), so it is not known which links were tested"
        return ""

    def _all_reduce(self, group: Any, ranks: Sequence[int]) -> tuple[bool, float]:
        """Return whether the sum was wrong, and the seconds that one all-reduce took."""
        message = torch.full((self._probe.message_bytes // 4,), self._attempt.rank + 1.0, device=self._probe.device)
        dist.all_reduce(message, group=group)  # which also opens the connections
        right = bool((message == sum(ranks) + len(ranks)).all())
        started = time.perf_counter()
        for _ in range(ROUNDS):
            dist.all_reduce(message, group=group)
        message[0].item()  # waits for the device
        return not right, (time.perf_counter() - started) / ROUNDS


def check(attempt: Attempt, probe: Probe) -> Finding:
    """Check only the all-reduce over all ranks."""
    return Collectives(attempt, probe, has_racks=False).all_ranks()


def bus_bandwidth(probe: Probe, ranks: int, seconds: float) -> float:
    """Return the bus bandwidth of an all-reduce in bytes per second, as nccl-tests defines it."""
    return probe.message_bytes * 2 * (ranks - 1) / ranks / seconds


def judge(probe: Probe, ranks: int, seconds: float, wrong: bool) -> Finding:
    """Return the finding for the all-reduce over all ranks."""
    if wrong:
        return failed(f"{probe.backend} gives a wrong sum", "try cluster.env.NCCL_NVLS_ENABLE=0, and report the nodes")
    bandwidth = bus_bandwidth(probe, ranks, seconds)
    text = f"{probe.backend} all-reduces over {ranks} ranks at {bandwidth / 1e9:.3g} GB/s"
    if bandwidth < probe.min_bandwidth:
        return failed(f"{text}, less than {probe.min_bandwidth / 1e9:g}", REMEDY)
    return passed(text if probe.min_bandwidth else f"{text}; only the sum is checked, not the speed")


def judge_nvlink(probe: Probe, rack: str, bandwidth: float, wrong: bool) -> Finding:
    """Return the finding for the slowest group between the nodes of a rack."""
    if wrong:
        return failed(f"{probe.backend} gives a wrong sum between the nodes of {rack}", "report the nodes")
    text = f"{probe.backend} all-reduces between the nodes of {rack} at {bandwidth / 1e9:.3g} GB/s"
    if bandwidth < probe.min_nvlink_bandwidth:
        limit = probe.min_nvlink_bandwidth / 1e9
        return failed(f"{text}, less than {limit:g}, so it seems to use the network and not NVLink", NVLINK_REMEDY)
    return passed(text if probe.min_nvlink_bandwidth else f"{text}; only the sum is checked, not the speed")
