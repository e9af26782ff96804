"""Scores responses in worker processes that can be killed, while generation goes on."""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import psutil

import trainer
from trainer.core.errors import UserError
from trainer.core.signals import STOP_SIGNALS
from trainer.rewards import Score

Outcome = Score | str  # text is the message of a reward fault


class RewardPool:
    """Worker processes that run the reward, each driven by a thread. A call that exceeds `timeout` is killed."""

    def __init__(self, spec: str, snapshot: Path | None, workers: int, timeout: float) -> None:
        self._arguments = [spec, *([str(snapshot)] if snapshot else [])]
        self._timeout = timeout
        self._requests: queue.SimpleQueue[tuple[Future[Outcome], Any] | None] = queue.SimpleQueue()
        self._started: list[Future[None]] = [Future() for _ in range(workers)]
        for started in self._started:
            threading.Thread(target=self._serve, args=(started,), daemon=True, name="reward").start()

    def wait_until_ready(self) -> None:
        """Wait until every worker has loaded the reward. Raises UserError if it does not import."""
        for started in self._started:
            started.result()

    def submit(self, arguments: dict[str, Any], seed: int) -> Future[Outcome]:
        """Queue one reward call. `seed` seeds the worker's random number generators for that call."""
        future: Future[Outcome] = Future()
        self._requests.put((future, (arguments, seed)))
        return future

    def close(self) -> None:
        """Stop the workers once the queued calls are done. This does not wait for them."""
        for _ in self._started:
            self._requests.put(None)

    def _serve(self, started: Future[None]) -> None:
        # Slurm signals every process of the job step. Workers inherit this signal mask, so they survive that even while
        # they are starting.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        worker = _Worker(self._arguments)
        try:
            worker.start()
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(None)
        while item := self._requests.get():
            future, request = item
            try:
                future.set_result(worker.call(request, self._timeout))
            except Exception as error:
                future.set_exception(error)
        worker.kill()


class _Worker:
    """One worker process, which is restarted after it dies or times out."""

    def __init__(self, arguments: list[str]) -> None:
        self._arguments = arguments
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: Connection

    def start(self) -> None:
        self._connection, theirs = Pipe()
        path = [str(Path(trainer.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "trainer.rewards.worker", str(theirs.fileno()), *self._arguments],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(path)},
            )
        try:
            problem = self._connection.recv()
        except (EOFError, ConnectionError):
            problem = f"reward={self._arguments[0]}: its process died while importing it; fix the file"
        if problem:
            self.kill()
            raise UserError(problem)

    def call(self, request: Any, timeout: float) -> Outcome:
        # A worker may be killed from outside, so its death counts as a reward fault only if it happens twice.
        deaths = 0
        for _ in range(5):  # each of Slurm's signals may cost one more call
            if self._process is None:
                self.start()
            try:
                self._connection.send(request)
                if not self._connection.poll(timeout):
                    self.kill()
                    return f"no result within scoring.timeout_seconds={timeout:g}"
                if (outcome := self._connection.recv()) is not None:
                    return outcome
            except (EOFError, ConnectionError):
                deaths += 1
            self.kill()
            if deaths == 2:
                break
        return "the reward's process died"

    def kill(self) -> None:
        if self._process:
            worker = psutil.Process(self._process.pid)
            for process in (worker, *worker.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self._process.wait()
            self._connection.close()
        self._process = None
