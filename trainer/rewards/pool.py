"""Scores responses in worker processes that can be killed, while generation goes on."""

import functools
import signal
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from trainer import rewards
from trainer.core.errors import UserError
from trainer.core.signals import STOP_SIGNALS
from trainer.rewards.calls import CallQueue, Limits, Outcome, Pending, Request
from trainer.rewards.faults import Cause
from trainer.rewards.processes import Output
from trainer.rewards.session import Session
from trainer.rewards.signatures import Signature
from trainer.rewards.worker_process import FindSnapshot, WorkerProcess


class RewardPool:
    """Worker processes that run one reward, each driven by a thread. A call that exceeds `timeout` is killed.

    A worker makes one call at a time, unless the reward is async.
    """

    def __init__(
        self,
        spec: str,
        snapshot: Path | None,
        workers: int,
        timeout: float,
        find_snapshot: FindSnapshot | None = None,
        limits: Limits | None = None,
    ) -> None:
        """A restarted worker loads the reward from `find_snapshot()`, since files may have been edited by then."""
        self._spec, self._snapshot, self._limits = spec, snapshot, limits or Limits()
        self._queue = CallQueue(self._limits, spec in rewards.BUILT_IN)
        find = find_snapshot or (lambda: snapshot)
        self._new_worker = functools.partial(WorkerProcess, spec, find, timeout, Output("the reward"))
        self._started: list[Future[Signature | None]] = [Future() for _ in range(workers)]
        self._threads: list[threading.Thread] = []
        for started in self._started:
            self._add_worker(started)

    def wait_until_ready(self) -> None:
        """Wait until every worker has loaded the reward. Raises UserError if it does not import.

        If the import fails because a service is away, every call tries it again, and is a fault until it succeeds.
        """
        for started in self._started:
            started.result()

    @property
    def signature(self) -> Signature:
        """How the reward is called. If no worker could import it yet, that is read from its file."""
        loaded = next(filter(None, (started.result() for started in self._started)), None)
        return loaded or rewards.parsed_signature(self._spec, self._snapshot) or Signature()

    def submit(self, arguments: dict[str, Any], seed: int, messages: Any = None) -> Future[Outcome]:
        """Queue one reward call. `seed` seeds the worker's random number generators for that call."""
        self._queue.add(call := Pending(Request(arguments, seed, messages)))
        return call.future

    def close(self, wait: bool = False) -> None:
        """Stop the workers once the queued calls are done."""
        self._queue.close()
        while wait and (alive := [thread for thread in self._threads if thread.is_alive()]):
            alive[0].join()

    def _add_worker(self, started: Future[Signature | None] | None = None) -> None:
        thread = threading.Thread(target=self._serve, args=(self._new_worker(), started), daemon=True)
        thread.start()
        with self._queue.changed:
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _serve(self, worker: WorkerProcess, started: Future[Signature | None] | None) -> None:
        # Slurm signals every process of the job step. Workers inherit this signal mask, so they survive that even while
        # they are starting.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        if started:
            try:
                if (fault := worker.start(self._snapshot)) and fault.cause is not Cause.OUTAGE:
                    raise UserError(str(fault))
            except Exception as error:
                started.set_exception(error)
                return
            self._limits.has_async_reward |= bool(worker.signature and worker.signature.is_async)
            started.set_result(worker.signature)
        while self._queue.wait() and self._work(worker):
            pass
        worker.kill()

    def _work(self, worker: WorkerProcess) -> bool:
        """Make one call, or many of an async reward. Return False if another thread has taken over."""
        outcome: Outcome | Exception | None
        try:
            if not (outcome := worker.restart()) and worker.signature and worker.signature.is_async:
                (session := Session(worker, self._queue, self._add_worker)).run()
                return not session.replaced
        except Exception as error:
            outcome = error
        # An import that has failed is no answer to a call that comes much later.
        if call := self._queue.take(ended=lambda: bool(outcome) and self._queue.empty):
            try:
                outcome = outcome or worker.call(call.request)
            except Exception as error:
                outcome = error
            self._queue.finish(call, outcome)
        return True
