"""Decides which ranks, if any, are the cause of a hang.

A node that is blamed twice is excluded from the run, so a wrong guess loses a healthy node and keeps the bad one. Stack
traces and heartbeat counts are therefore not used as evidence: under NCCL a rank waits for its peers in whichever line
next needs the GPU, and the stages of a pipeline advance at different rates.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trainer.runtime.recorder import Operation

NOBODY = "no rank could be singled out"
LISTED_RANKS = 8


class RankReport(NamedTuple):
    """What a rank reports about itself when the watchdog fires."""

    node: str
    phase: str
    waiting_in: Operation | None = None
    recorded: bool = True  # False if it has not managed to read its flight recorder


class Verdict(NamedTuple):
    """The cause of a hang. `rank` and `node` are set only if the reports prove them."""

    text: str
    phase: str
    rank: int | None = None
    node: str = ""


def judge(reports: Mapping[int, RankReport], ranks: int, nodes: Sequence[str] = ()) -> Verdict:
    """Return what the reports prove. `nodes` has each rank's node, if the ranks got far enough to exchange them."""
    phase = Counter(report.phase for report in reports.values()).most_common(1)[0][0]
    if silent := [rank for rank in range(ranks) if rank not in reports]:
        their_nodes = {nodes[rank] if nodes else "" for rank in silent}
        return _accuse(silent, their_nodes, f"stopped answering in {phase}", phase)
    if ranks == 1:
        return Verdict(f"rank 0 is stuck in {phase}", phase, 0)
    if unread := sorted(rank for rank, report in reports.items() if not report.recorded):
        return Verdict(f"{NOBODY} in {phase}: the flight recorder of {_listed(unread)} could not be read", phase)

    waiting = Counter(report.waiting_in for report in reports.values() if report.waiting_in)
    for operation, count in waiting.items():
        if count == len(operation.members) and not operation.point_to_point:
            entered = f"{_listed(operation.members)} entered {operation.name} and did not finish it"
            return Verdict(f"{NOBODY} in {phase}: {entered}", phase)

    # The recorder misses some waits, such as gloo's sends and receives and vLLM's own collective kernels. So a rank
    # outside every recorded operation may not be the cause. All such ranks are suspects, and a node is blamed only if
    # they are all on it.
    absent = sorted(rank for rank, report in reports.items() if not report.waiting_in)
    awaited = [operation for operation in waiting if set(absent) & set(operation.members)]
    if not awaited:
        return Verdict(f"{NOBODY} in {phase}", phase)
    phase = reports[absent[0]].phase
    stuck = f"{'is' if len(absent) == 1 else 'are'} stuck in {phase} while others wait in {awaited[0].name}"
    return _accuse(absent, {reports[rank].node for rank in absent}, stuck, phase)


def _accuse(suspects: Sequence[int], their_nodes: set[str], what: str, phase: str) -> Verdict:
    """Name a rank only if it is the one suspect, and a node only if all suspects are on it."""
    text, node = f"{_listed(suspects)} {what}", min(their_nodes) if len(their_nodes) == 1 else ""
    if len(suspects) == 1:
        return Verdict(text, phase, suspects[0], node)
    return Verdict(f"on {node}, {text}" if node else f"{NOBODY}: {text}", phase, None, node)


def _listed(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - LISTED_RANKS} more" if len(ranks) > LISTED_RANKS else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:LISTED_RANKS]))}{more}"
