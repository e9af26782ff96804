"""The rank's handle on one reward worker."""

import struct
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO

from trainer.core.suspension import slices
from trainer.rewards.calls import INTERRUPTED, MAX_TRIES, TIMED_OUT, Outcome, Request
from trainer.rewards.faults import Cause, Fault
from trainer.rewards.processes import KeptProcess, Output, activity, ending, import_seconds
from trainer.rewards.signatures import Signature

FindSnapshot = Callable[[], Path | None]
# With `-m`, every child that multiprocessing spawns would import the worker's module again.
WORKER = "from trainer.rewards.worker import main; main()"
# What an event loop is doing: the number of the call that it runs, or 0, and a count that grows while it is not stuck.
# The worker writes it to a mapped file, which the rank can read even if the worker holds Python's lock or has died.
PULSE = struct.Struct("qq")


class WorkerProcess:
    """One worker process with its keeper, which are restarted after the worker dies or times out."""

    def __init__(self, spec: str, find_snapshot: FindSnapshot, timeout: float, output: Output) -> None:
        self._spec, self._find_snapshot, self.timeout, self._output = spec, find_snapshot, timeout, output
        self.process: KeptProcess | None = None
        self.signature: Signature | None = None  # once the reward has been loaded
        self.connection: Connection
        self._pulse: IO[bytes]

    def start(self, snapshot: Path | None) -> Fault | None:
        """Start the process, and return the fault if it does not load the reward."""
        self.connection, theirs = Pipe()
        self._pulse = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - `kill` closes it
        self._pulse.write(PULSE.pack(0, 0))
        with theirs:
            descriptors = [theirs.fileno(), self._pulse.fileno()]
            arguments = [*map(str, [*descriptors, self.timeout]), self._spec, *([str(snapshot)] if snapshot else [])]
            self.process = KeptProcess(WORKER, arguments, descriptors, self._output)
        limit = import_seconds(self.timeout)
        late = f"reward={self._spec}: did not import within {limit:g} s; fix the file, or raise scoring.timeout_seconds"
        try:
            reply = self.connection.recv() if self._replies_within(limit) else Fault(late)
        except (EOFError, ConnectionError):
            return Fault(f"reward={self._spec}: its process {self.kill()} while importing it; fix the file")
        if isinstance(reply, Fault):
            self.kill()
            return reply
        self.signature = reply
        return None

    def restart(self) -> Fault | None:
        """Start the process unless it is running. Files may have been edited since the first start."""
        return None if self.process else self.start(self._find_snapshot())

    def pulse(self) -> tuple[int, int]:
        self._pulse.seek(0)
        call, count = PULSE.unpack(self._pulse.read(PULSE.size))
        return call, count

    def call(self, request: Request) -> Outcome:
        """Make one call of a reward that is not async."""
        # A worker may be killed from outside, so its death counts as a reward fault only if it happens twice.
        deaths = 0
        for _ in range(MAX_TRIES):
            if fault := self.restart():
                return fault
            try:
                self.connection.send((0, request))
                if (outcome := self._receive()) is not None:
                    return outcome
                self.kill()
            except (EOFError, ConnectionError):
                ending, deaths = self.kill(), deaths + 1
                if deaths == 2:
                    return Fault(f"the reward's process {ending}")
        return Fault(INTERRUPTED)

    def _receive(self) -> Outcome | None:
        """Return the worker's reply. If it takes too long, kill the worker and return a fault."""
        assert self.process
        if not self._replies_within(self.timeout / 2):
            earlier, _ = activity(self.process.pid)
            if not self._replies_within(self.timeout / 2):
                running, connected = activity(self.process.pid)
                self.kill()
                local = Cause.COMPUTING if running & earlier else Cause.UNKNOWN  # one has not slept in between
                return Fault(f"{TIMED_OUT}={self.timeout:g}", Cause.SERVICE if connected else local)
        outcome: Outcome | None = self.connection.recv()[1]
        return outcome

    def _replies_within(self, seconds: float) -> bool:
        return any(map(self.connection.poll, slices(seconds)))

    def kill(self, before_closing: Callable[[], None] = lambda: None) -> str:
        """Kill the worker and every process that it has started. Return how it ended, in words."""
        if not (process := self.process):
            return "was not running"
        code, self.process = process.kill(), None
        before_closing()
        self.connection.close()
        self._pulse.close()
        return ending(code)
