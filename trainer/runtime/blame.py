"""Decides which ranks, if any, hold up a job that hangs.

A node that is blamed twice is excluded from the run, so a wrong guess costs a healthy node and keeps the bad one.
Stacks and counts of heartbeats are therefore not used. Under NCCL a rank waits for its peers in whichever line next
needs the GPU, and the stages of a pipeline advance at different rates.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trainer.runtime.recorder import Operation

NOBODY = "no rank could be singled out"
LISTED_RANKS = 8


class Answer(NamedTuple):
    """What a rank says when the watchdog calls the roll."""

    node: str
    phase: str
    waiting_in: Operation | None = None
    recorded: bool = True  # False if it has not managed to read its flight recorder


class Verdict(NamedTuple):
    text: str
    phase: str
    rank: int | None = None
    node: str = ""


def judge(answers: Mapping[int, Answer], ranks: int, nodes: Sequence[str] = ()) -> Verdict:
    """Return what the answers prove. `nodes` has each rank's node, if the ranks got far enough to exchange them."""
    phase = Counter(answer.phase for answer in answers.values()).most_common(1)[0][0]
    if silent := [rank for rank in range(ranks) if rank not in answers]:
        homes = {nodes[rank] if nodes else "" for rank in silent}
        return _accuse(silent, homes, f"stopped answering in {phase}", phase)
    if ranks == 1:
        return Verdict(f"rank 0 is stuck in {phase}", phase, 0)
    if unread := sorted(rank for rank, answer in answers.items() if not answer.recorded):
        return Verdict(f"{NOBODY} in {phase}: the flight recorder of {_listed(unread)} could not be read", phase)

    waiting = Counter(answer.waiting_in for answer in answers.values() if answer.waiting_in)
    for operation, count in waiting.items():
        if count == len(operation.members) and not operation.point_to_point:
            entered = f"{_listed(operation.members)} entered {operation.name} and did not finish it"
            return Verdict(f"{NOBODY} in {phase}: {entered}", phase)

    # The recorder misses some waits, such as gloo's sends and receives and vLLM's own collective kernels. A rank
    # outside every recorded operation may be innocent, so all such ranks count, and they must share a node.
    absent = sorted(rank for rank, answer in answers.items() if not answer.waiting_in)
    awaited = [operation for operation in waiting if set(absent) & set(operation.members)]
    if not awaited:
        return Verdict(f"{NOBODY} in {phase}", phase)
    phase = answers[absent[0]].phase
    stuck = f"{'is' if len(absent) == 1 else 'are'} stuck in {phase} while others wait in {awaited[0].name}"
    return _accuse(absent, {answers[rank].node for rank in absent}, stuck, phase)


def _accuse(suspects: Sequence[int], homes: set[str], what: str, phase: str) -> Verdict:
    """Name a rank only if it is the one suspect, and a node only if all suspects are on it."""
    text, node = f"{_listed(suspects)} {what}", min(homes) if len(homes) == 1 else ""
    if len(suspects) == 1:
        return Verdict(text, phase, suspects[0], node)
    return Verdict(f"on {node}, {text}" if node else f"{NOBODY}: {text}", phase, None, node)


def _listed(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - LISTED_RANKS} more" if len(ranks) > LISTED_RANKS else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:LISTED_RANKS]))}{more}"
