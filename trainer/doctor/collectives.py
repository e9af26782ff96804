"""Times an all-reduce over all ranks, and checks its sum."""

import time

import torch
import torch.distributed as dist

from trainer.control import world
from trainer.control.attempt import Attempt
from trainer.devices.probes import Probe
from trainer.doctor.findings import Finding, failed, not_applicable, passed

ROUNDS = 5
REMEDY = (
    "see the log with cluster.env.NCCL_DEBUG=INFO, and check NCCL_SOCKET_IFNAME, GLOO_SOCKET_IFNAME and NCCL_IB_HCA"
)


def check(attempt: Attempt, probe: Probe) -> Finding:
    ranks = attempt.ranks
    if ranks == 1:
        return not_applicable("there is one rank; give gpus=2 or nodes=2")
    world.connect(attempt, probe.backend)
    message = torch.full((probe.message_bytes // 4,), attempt.rank + 1.0, device=probe.device)
    dist.all_reduce(message)  # which also opens the connections
    right = bool((message == ranks * (ranks + 1) // 2).all())
    started = time.perf_counter()
    for _ in range(ROUNDS):
        dist.all_reduce(message)
    message[0].item()  # waits for the device
    seconds = (time.perf_counter() - started) / ROUNDS
    wrong, seconds = world.World().max([not right, seconds])
    return judge(probe, ranks, seconds, bool(wrong))


def judge(probe: Probe, ranks: int, seconds: float, wrong: bool) -> Finding:
    if wrong:
        return failed(f"{probe.backend} gives a wrong sum", "try cluster.env.NCCL_NVLS_ENABLE=0, and report the nodes")
    bandwidth = probe.message_bytes * 2 * (ranks - 1) / ranks / seconds  # the bus bandwidth of nccl-tests
    text = f"{probe.backend} all-reduces over {ranks} ranks at {bandwidth / 1e9:.3g} GB/s"
    if bandwidth < probe.least_bandwidth:
        return failed(f"{text}, less than {probe.least_bandwidth / 1e9:g}", REMEDY)
    return passed(text if probe.least_bandwidth else f"{text}; the sum is checked, and not the speed")
