"""Finds the rank that holds the others up, and ends the attempt."""

import faulthandler
import os
import sys
import threading
import time
import traceback

from trainer import files
from trainer.control.attempt import Attempt

ROLL_CALL_SECONDS = 10


def arm_backstop(patience: float) -> None:
    """If even the watchdog's thread stops running (C code holds the GIL), dump the stacks from C and exit."""
    if patience < threading.TIMEOUT_MAX / 2:
        faulthandler.dump_traceback_later(patience + 3 * ROLL_CALL_SECONDS, exit=True)


def report_and_exit(attempt: Attempt, phase: str, position: tuple[int, int], patience: float) -> None:
    """Every rank that still runs comes here at about the same time. They meet in files: the store may be stuck."""
    print(f"watchdog: no rank has advanced for {patience:.0f} s; this one is in {phase}", file=sys.stderr, flush=True)
    faulthandler.dump_traceback()
    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    waiting = any("torch/distributed/" in frame.filename for frame in stack[-3:])
    own = {"node": attempt.node, "phase": phase, "order": f"{position[0]} {int(waiting)} {position[1]}"}
    attempt.note(f"watchdog-{attempt.rank}", replace=True, **own)

    answers = {attempt.rank: own}
    give_up = time.monotonic() + ROLL_CALL_SECONDS
    while attempt.folder and len(answers) < attempt.ranks and time.monotonic() < give_up:
        time.sleep(0.5)
        for path in attempt.folder.glob("watchdog-*"):
            answers.setdefault(int(path.name.removeprefix("watchdog-")), files.read_note(path))
    if attempt.folder:
        rank, where, how = _culprit(answers, attempt.ranks, phase)
        error = (
            f"rank {rank} {how} in {where['phase']}, and no rank advanced for {patience:.0f} s; stacks are in the log"
        )
        print(f"watchdog: {error}", file=sys.stderr, flush=True)
        attempt.fail("hang", error, rank=rank, node=where["node"], phase=where["phase"])
        time.sleep(1)  # so that the other ranks' stacks reach the log
    os._exit(1)


def _culprit(answers: dict[int, dict[str, str]], ranks: int, phase: str) -> tuple[int, dict[str, str], str]:
    """A rank that does not answer; else the one furthest behind, preferring one that is not waiting in a collective."""
    for rank in range(ranks):
        if rank not in answers:
            return rank, {"node": "", "phase": phase}, "stopped answering"
    rank = min(answers, key=lambda rank: ([int(part) for part in answers[rank]["order"].split()], rank))
    return rank, answers[rank], "is stuck"
