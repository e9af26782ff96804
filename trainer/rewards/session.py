"""Keeps many calls of an async reward in flight in one worker, and repeats those that another call has disturbed."""

import itertools
import threading
from collections.abc import Callable

from trainer.rewards.calls import INTERRUPTED, MAX_TRIES, TIMED_OUT, CallQueue, Outcome, Pending
from trainer.rewards.faults import Cause, Fault
from trainer.rewards.processes import activity
from trainer.rewards.worker_process import WorkerProcess

POLL_SECONDS = 0.1
RECEIVED = "received"  # a worker's first reply to a request


class Session:
    """The life of one worker process with an event loop. One thread sends it calls, while `run` reads its replies."""

    def __init__(self, worker: WorkerProcess, queue: CallQueue, replace: Callable[[], None]) -> None:
        """`replace` starts another worker in place of this one."""
        self._worker, self._queue, self._replace = worker, queue, replace
        self._in_flight: dict[int, Pending] = {}  # by number
        self._unreceived = 0  # the number of a call that the worker has not read yet
        self._ended = self.replaced = False
        self._sender = threading.Thread(target=self._send, daemon=True)
        self._pulse = worker.pulse()
        self._stuck_seconds = 0.0  # counted in polls, which leaves out any time for which the job is suspended
        self._running: set[tuple[int, int]] | None = None  # the processes that were computing halfway to a time-out

    def run(self) -> None:
        """Serve until the worker has to be killed, or there is nothing left for it to do."""
        self._sender.start()
        try:
            while self._in_flight or not (self.replaced or self._queue.finished):
                if not (self._read() if self._worker.connection.poll(POLL_SECONDS) else self._check_pulse()):
                    break
        except (EOFError, OSError):
            culprit = self._culprit()
            ending = self._kill()
            if culprit in self._in_flight:  # a worker may be killed from outside, so only a second death is a fault
                self._in_flight[culprit].deaths += 1
                if self._in_flight[culprit].deaths == 2:
                    self._queue.finish(self._in_flight.pop(culprit), Fault(f"the reward's process {ending}"))
        finally:
            self._kill()
            self._queue.put_back(self._in_flight.values())

    def _send(self) -> None:
        for number in itertools.count(1):
            with self._queue.changed:
                if not (call := self._queue.take(True, self._accepts, lambda: self._ended or self.replaced)):
                    return
                self._in_flight[number], self._unreceived = call, number
            try:
                self._worker.connection.send((number, call.request))
            except OSError:  # `run` finds that the worker has died
                return
            except Exception as error:  # the arguments cannot be pickled
                self._finish(number, error)

    def _accepts(self, call: Pending) -> bool:
        """A worker whose loop is blocked does not read its last call, and so leaves the next ones to other workers."""
        if not self._in_flight:
            return True
        return not (self._unreceived or call.runs_alone or next(iter(self._in_flight.values())).runs_alone)

    def _read(self) -> bool:
        """Handle one reply, and return whether the worker can go on."""
        number, reply = self._worker.connection.recv()
        if reply is None:
            self._in_flight[number].interruptions += 1
            if self._in_flight[number].interruptions == MAX_TRIES:
                self._finish(number, Fault(INTERRUPTED))
            return False
        if reply == RECEIVED and not isinstance(reply, Fault):
            with self._queue.changed:
                self._unreceived = 0
                self._queue.changed.notify_all()
            return True
        # The call may have left threads or processes behind. They are killed when the other calls have ended.
        if isinstance(reply, Fault) and reply.startswith(TIMED_OUT) and not self.replaced:
            with self._queue.changed:
                self.replaced = True
            self._replace()
        self._finish(number, reply)
        return True

    def _check_pulse(self) -> bool:
        """Return False if the event loop has been stuck for the whole time limit, which is then one call's fault."""
        worker = self._worker
        assert worker.process
        self._stuck_seconds += POLL_SECONDS
        if (pulse := worker.pulse()) != self._pulse or not self._in_flight:
            self._pulse, self._stuck_seconds, self._running = pulse, 0.0, None
        if self._running is None and self._stuck_seconds > worker.timeout / 2:
            self._running = activity(worker.process.pid)[0]
        elif self._running is not None and self._stuck_seconds > worker.timeout:
            running, connected = activity(worker.process.pid)
            cause = Cause.COMPUTING if running & self._running else Cause.SERVICE if connected else Cause.UNKNOWN
            culprit = self._culprit()
            self._kill()
            if culprit in self._in_flight:
                self._finish(culprit, Fault(f"{TIMED_OUT}={worker.timeout:g}, and it blocked the event loop", cause))
            return False
        return True

    def _culprit(self) -> int:
        """Return the number of the call that has killed or blocked the worker. If that is unknown, suspect all."""
        with self._queue.changed:
            self._ended = True
        if (running := self._worker.pulse()[0]) in self._in_flight:
            return running
        for call in self._in_flight.values():
            call.suspicions += 1
        return next(iter(self._in_flight)) if len(self._in_flight) == 1 else 0

    def _finish(self, number: int, outcome: Outcome | Exception) -> None:
        with self._queue.changed:
            call = self._in_flight.pop(number)
            self._unreceived = 0 if self._unreceived == number else self._unreceived
        self._queue.finish(call, outcome)

    def _kill(self) -> str:
        with self._queue.changed:
            self._ended = True
            self._queue.changed.notify_all()
        return self._worker.kill(before_closing=self._sender.join)
