"""Scores responses in worker processes that can be killed, while generation goes on."""

import contextlib
import queue
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import psutil

from trainer.core.errors import UserError
from trainer.core.signals import STOP_SIGNALS
from trainer.rewards import Score
from trainer.rewards.faults import Cause, Fault
from trainer.rewards.processes import KeptProcess, Output, ending, import_seconds

Outcome = Score | Fault
FindSnapshot = Callable[[], Path | None]
TIMED_OUT = "no result within scoring.timeout_seconds"
# With `-m`, every child that multiprocessing spawns would import the worker's module again.
WORKER = "from trainer.rewards.worker import main; main()"


class RewardPool:
    """Worker processes that run the reward, each driven by a thread. A call that exceeds `timeout` is killed."""

    def __init__(
        self, spec: str, snapshot: Path | None, workers: int, timeout: float, find_snapshot: FindSnapshot | None = None
    ) -> None:
        """A restarted worker loads the reward from `find_snapshot()`, since files may have been edited by then."""
        self._requests: queue.SimpleQueue[tuple[Future[Outcome], Any] | None] = queue.SimpleQueue()
        self._started: list[Future[None]] = [Future() for _ in range(workers)]
        self._threads, output = [], Output("the reward")
        for started in self._started:
            worker = _Worker(spec, find_snapshot or (lambda: snapshot), timeout, output)
            self._threads.append(threading.Thread(target=self._serve, args=(worker, snapshot, started), daemon=True))
            self._threads[-1].start()

    def wait_until_ready(self) -> None:
        """Wait until every worker has loaded the reward. Raises UserError if it does not import.

        If the import fails because a service is away, every call tries it again, and is a fault until it succeeds.
        """
        for started in self._started:
            started.result()

    def submit(self, arguments: dict[str, Any], seed: int) -> Future[Outcome]:
        """Queue one reward call. `seed` seeds the worker's random number generators for that call."""
        future: Future[Outcome] = Future()
        self._requests.put((future, (arguments, seed)))
        return future

    def close(self, wait: bool = False) -> None:
        """Stop the workers once the queued calls are done."""
        for _ in self._threads:
            self._requests.put(None)
        for thread in self._threads if wait else ():
            thread.join()

    def _serve(self, worker: "_Worker", snapshot: Path | None, started: Future[None]) -> None:
        # Slurm signals every process of the job step. Workers inherit this signal mask, so they survive that even while
        # they are starting.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            if (fault := worker.start(snapshot)) and fault.cause is not Cause.OUTAGE:
                raise UserError(str(fault))
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(None)
        while item := self._requests.get():
            future, request = item
            try:
                future.set_result(worker.call(request))
            except Exception as error:
                future.set_exception(error)
        worker.kill()


class _Worker:
    """One worker process with its keeper, which are restarted after the worker dies or times out."""

    def __init__(self, spec: str, find_snapshot: FindSnapshot, timeout: float, output: Output) -> None:
        self._spec, self._find_snapshot, self._timeout, self._output = spec, find_snapshot, timeout, output
        self._process: KeptProcess | None = None
        self._connection: Connection

    def start(self, snapshot: Path | None) -> Fault | None:
        """Start the process, and return the fault if it does not load the reward."""
        self._connection, theirs = Pipe()
        with theirs:
            arguments = [str(theirs.fileno()), self._spec, *([str(snapshot)] if snapshot else [])]
            self._process = KeptProcess(WORKER, arguments, theirs.fileno(), self._output)
        limit = import_seconds(self._timeout)
        late = f"reward={self._spec}: did not import within {limit:g} s; fix the file, or raise scoring.timeout_seconds"
        try:
            fault = self._connection.recv() if self._connection.poll(limit) else Fault(late)
        except (EOFError, ConnectionError):
            return Fault(f"reward={self._spec}: its process {self.kill()} while importing it; fix the file")
        if fault:
            self.kill()
        return fault

    def call(self, request: Any) -> Outcome:
        # A worker may be killed from outside, so its death counts as a reward fault only if it happens twice.
        deaths = 0
        for _ in range(5):  # each of Slurm's signals may cost one more call
            if self._process is None and (fault := self.start(self._find_snapshot())):
                return fault
            try:
                self._connection.send(request)
                if (outcome := self._receive()) is not None:
                    return outcome
                self.kill()
            except (EOFError, ConnectionError):
                ending, deaths = self.kill(), deaths + 1
                if deaths == 2:
                    return Fault(f"the reward's process {ending}")
        return Fault("every call was interrupted by SIGTERM or SIGUSR2")

    def _receive(self) -> Outcome | None:
        """Return the worker's reply. If it takes too long, kill the worker and return a fault."""
        if not self._connection.poll(self._timeout / 2):
            earlier, _ = self._activity()
            if not self._connection.poll(self._timeout / 2):
                running, connected = self._activity()
                self.kill()
                local = Cause.COMPUTING if running & earlier else Cause.UNKNOWN  # one has not slept in between
                return Fault(f"{TIMED_OUT}={self._timeout:g}", Cause.SERVICE if connected else local)
        return self._connection.recv()

    def _activity(self) -> tuple[set[tuple[int, int]], bool]:
        """Return the id of each running process with how often it has slept, and whether any process is connected."""
        assert self._process
        running, connected = set(), False
        for process in psutil.Process(self._process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.status() == psutil.STATUS_RUNNING:
                    running.add((process.pid, process.num_ctx_switches().voluntary))
                connected |= any(each.raddr for each in process.net_connections())
        return running, connected

    def kill(self) -> str:
        """Kill the worker and every process that it has started. Return how it ended, in words."""
        if not (process := self._process):
            return "was not running"
        code, self._process = process.kill(), None
        self._connection.close()
        return ending(code)
