"""A reward worker. `main` takes the arguments `SOCKET SPEC [SNAPSHOT]` from the command line."""

import contextlib
import faulthandler
import mmap
import os
import random
import signal
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from trainer import rewards
from trainer.core.errors import UserError
from trainer.core.signals import STOP_SIGNALS
from trainer.rewards import faults, keeper
from trainer.rewards.faults import Fault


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


class NetworkUse:
    """Notices when the reward opens a network connection, whichever library it uses."""

    def __init__(self) -> None:
        self.connected = False
        sys.addaudithook(self._note)

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "socket.connect" and isinstance(arguments[1], tuple):
            self.connected = True


@contextlib.contextmanager
def no_fork_returns(folder: Path | None) -> Iterator[mmap.mmap]:
    """End a forked child that leaves the reward's code as a script would end. It must not become a second worker.

    Yields shared memory, into which a child that leaves with an exception writes its description.
    """
    worker, status, raised = os.getpid(), 0, mmap.mmap(-1, faults.MAX_CHARACTERS)
    try:
        yield raised
    except BaseException as error:
        if os.getpid() == worker:
            raise
        if isinstance(error, SystemExit):
            status = error.code % 256 if isinstance(error.code, int) else int(error.code is not None)
        else:
            status = 1
            raised.write(faults.describe(error, folder).encode(errors="replace")[: len(raised)])
    finally:
        with contextlib.suppress(OSError, ValueError):  # the reward may have closed it
            sys.stdout.flush()
        if os.getpid() != worker:
            os._exit(status)


def enter_stand_in(snapshot: Path | None) -> None:
    """Make relative paths lead to the run's copies. The snapshot's mark holds the way to its working directory."""
    if snapshot and (mark := snapshot / rewards.COMPLETE).exists() and (way := mark.read_bytes()):
        os.chdir(snapshot / os.fsdecode(way))


def serve(connection: Connection, spec: str, snapshot: Path | None) -> None:
    """Load the reward, send None when ready or else a fault, and then reply to each request.

    A reply is a score, or a fault, or None to ask that the call be repeated in a new worker.
    """
    source = rewards.source_of(spec, snapshot)
    folder = source and source.parent
    enter_stand_in(snapshot)
    try:
        with no_fork_returns(folder):
            reward = rewards.load(spec, snapshot)
    except UserError as error:
        connection.send(Fault(str(error), faults.cause_of(error)))
        return
    interruptions, network = Interruptions(), NetworkUse()
    connection.send(None)
    while True:
        arguments, seed = connection.recv()
        interruptions.calling, network.connected = True, False
        outcome: rewards.Score | Fault
        try:
            with no_fork_returns(folder) as raised:
                outcome = score(reward, arguments, seed)
            if in_child := raised.read().rstrip(b"\0").decode(errors="replace"):
                outcome = Fault(f"a forked child raised {in_child}")
        except BaseException as error:
            cause = faults.cause_of(error, network.connected, str(arguments))
            outcome = Fault(faults.describe(error, folder), cause)
        interruptions.calling = False
        connection.send(None if interruptions.interrupted else outcome)


def main() -> None:
    descriptor = int(sys.argv[1])
    keeper.fork_worker(descriptor)
    os.set_inheritable(descriptor, False)
    faulthandler.enable()
    with contextlib.suppress(EOFError, ConnectionError):  # the rank has ended
        serve(Connection(descriptor), sys.argv[2], Path(sys.argv[3]) if sys.argv[3:] else None)
