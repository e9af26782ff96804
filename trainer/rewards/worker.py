"""A reward worker: `python -m trainer.rewards.worker SOCKET SPEC [SNAPSHOT]`."""

import os
import random
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from trainer import rewards
from trainer.core.errors import UserError
from trainer.core.signals import STOP_SIGNALS, die_with_parent


def score(reward: rewards.Reward, arguments: dict[str, Any], seed: int) -> rewards.Score:
    """Seed the random number generators, and call the reward."""
    # A reward that draws random numbers must draw the same ones after a resume.
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
    return rewards.call(reward, arguments)


class Interruptions:
    """Notices stop signals that may have killed a reward's child processes, which makes its score unreliable.

    Slurm signals every process of a job step. Blocking the signals would protect the children too, but the reward could
    then not terminate them itself.
    """

    def __init__(self) -> None:
        self.calling = self.interrupted = False
        self._handle(self._note)
        os.register_at_fork(after_in_child=lambda: self._handle(signal.SIG_DFL))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def _handle(self, handler: Any) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        self.interrupted |= self.calling or bool(psutil.Process().children())


def serve(connection: Connection, spec: str, snapshot: Path | None) -> None:
    """Load the reward, send None when ready, and then reply to each request.

    A reply is a score, or the text of an error, or None to ask that the call be repeated in a new worker.
    """
    try:
        reward = rewards.load(spec, snapshot)
    except UserError as error:
        traceback.print_exception(error.__cause__ or error)
        connection.send(str(error))
        return
    interruptions = Interruptions()
    connection.send(None)
    seen: set[type] = set()
    while True:
        arguments, seed = connection.recv()
        interruptions.calling = True
        outcome: rewards.Score | str
        try:
            outcome = score(reward, arguments, seed)
        except Exception as error:
            if type(error) not in seen:
                seen.add(type(error))
                traceback.print_exc()
            outcome = f"{type(error).__name__}: {error}"
        interruptions.calling = False
        connection.send(None if interruptions.interrupted else outcome)


if __name__ == "__main__":
    die_with_parent()
    try:
        serve(Connection(int(sys.argv[1])), sys.argv[2], Path(sys.argv[3]) if sys.argv[3:] else None)
    except (EOFError, ConnectionError):
        sys.exit()
