"""A reward worker. `main` takes the arguments `SOCKET PULSE TIMEOUT SPEC [SNAPSHOT]` from the command line."""

import contextlib
import contextvars
import faulthandler
import mmap
import os
import random
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from trainer import rewards
from trainer.core.errors import UserError
from trainer.core.signals import STOP_SIGNALS
from trainer.core.suspension import AwakeClock
from trainer.rewards import faults, keeper
from trainer.rewards.calls import Outcome, Request
from trainer.rewards.faults import Fault
from trainer.rewards.signatures import Signature


@dataclass
class Running:
    """A call, while it is being made."""

    arguments: dict[str, Any]
    responses: int = 1
    connected: bool = False  # whether it has opened a network connection
    outcome: Outcome | None = None


_running: contextvars.ContextVar[Running] = contextvars.ContextVar("running")


class Interruptions:
    """Notices stop signals that may have killed a reward's child processes, which makes its score unreliable.

    Slurm signals every process of a job step. Blocking the signals would protect the children too, but the reward could
    then not terminate them itself.
    """

    def __init__(self) -> None:
        self.calling, self.interrupted = 0, False  # the first counts the calls in flight
        self._handle(self._note)
        os.register_at_fork(after_in_child=lambda: self._handle(signal.SIG_DFL))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def _handle(self, handler: Any) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        self.interrupted |= bool(self.calling or psutil.Process().children())


class NetworkUse:
    """Notices when the reward opens a network connection, whichever library it uses. An async call notes its own."""

    def __init__(self) -> None:
        self.connected = False
        sys.addaudithook(self._note)

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "socket.connect" and isinstance(arguments[1], tuple):
            (_running.get(None) or self).connected = True


class Caller:
    """Calls the reward, and describes a call that fails. An outcome of None asks for the call to be repeated."""

    def __init__(self, reward: rewards.Reward, folder: Path | None) -> None:
        self._reward, self._folder, self.signature = reward, folder, Signature.of(reward)
        self._interruptions, self._network = Interruptions(), NetworkUse()

    def call(self, request: Request) -> Outcome | None:
        with self._calling(request) as call:
            call.outcome = self._scores(call, rewards.result_of(self._reward, call.arguments))
        return call.outcome

    async def call_async(self, request: Request) -> Outcome | None:
        with self._calling(request) as call:
            call.outcome = self._scores(call, await self._reward(**call.arguments))
        return call.outcome

    def _scores(self, call: Running, result: Any) -> Outcome:
        if self.signature.takes_group:
            return rewards.as_scores(result, call.responses)
        return rewards.as_score(result)

    @contextlib.contextmanager
    def _calling(self, request: Request) -> Iterator[Running]:
        call = Running(self.signature.select(request.arguments, request.messages))
        call.responses = len(call.arguments["solution_strs"]) if self.signature.takes_group else 1
        self._network.connected = False
        if self.signature.is_async:
            _running.set(call)
        # A reward that draws random numbers must draw the same ones after a resume.
        random.seed(request.seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(request.seed % 2**32)
        self._interruptions.calling += 1
        try:
            with no_fork_returns(self._folder) as raised:
                yield call
            if in_child := raised.read().rstrip(b"\0").decode(errors="replace"):
                call.outcome = Fault(f"a forked child raised {in_child}")
        except BaseException as error:
            cause = faults.cause_of(error, call.connected or self._network.connected, str(call.arguments))
            call.outcome = Fault(faults.describe(error, self._folder), cause)
        self._interruptions.calling -= 1
        call.outcome = None if self._interruptions.interrupted else call.outcome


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


def serve(connection: Connection, pulse: int, timeout: float, spec: str, snapshot: Path | None) -> None:
    """Load the reward, send its signature or else a fault, and then reply to each numbered request.

    A reply has the number, and a score, or a fault, or None to ask that the call be repeated in a new worker.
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
    caller = Caller(reward, folder)
    if caller.signature.is_async:
        from trainer.rewards.event_loop import EventLoop  # only these workers pay for importing asyncio

        loop = EventLoop(connection, pulse, timeout, caller.call_async)
        connection.send(caller.signature)
        loop.run()
    clock = AwakeClock()
    connection.send(caller.signature)
    while True:
        number, request = connection.recv()
        suspensions, outcome = clock.suspensions, caller.call(request)
        if clock.suspensions > suspensions and spec in rewards.BUILT_IN:
            outcome = caller.call(request)  # math-verify has a time limit of its own, and counts a late answer as wrong
        connection.send((number, outcome))


def main() -> None:
    descriptor, pulse, timeout, spec, *snapshot = sys.argv[1:]
    keeper.fork_worker(int(descriptor))
    for each in (descriptor, pulse):
        os.set_inheritable(int(each), False)
    faulthandler.enable()
    with contextlib.suppress(EOFError, ConnectionError):  # the rank has ended
        serve(Connection(int(descriptor)), int(pulse), float(timeout), spec, Path(*snapshot) if snapshot else None)
