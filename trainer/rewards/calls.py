"""The calls that wait for a reward's workers, and the limits on when they may start."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trainer.rewards import Score
from trainer.rewards.faults import Fault

Outcome = Score | list[Score] | Fault  # a list has the scores of a group
TIMED_OUT = "no result within scoring.timeout_seconds"
INTERRUPTED = "every call was interrupted by SIGTERM or SIGUSR2"
MAX_TRIES = 5  # each of Slurm's signals may cost one more call


class Request(NamedTuple):
    """What a worker is sent for one call."""

    arguments: dict[str, Any]
    seed: int
    messages: Any = None  # of the prompt


@dataclass(eq=False)
class Pending:
    """A call that has no outcome yet."""

    request: Request
    future: Future[Outcome] = field(default_factory=Future)
    interruptions: int = 0
    deaths: int = 0  # of workers, while this call was the one running
    suspicions: int = 0  # workers that died or hung with this call in flight, when no call could be blamed
    holds_slot: bool = False

    @property
    def runs_alone(self) -> bool:
        return self.suspicions > 1


class Limits:
    """The limits that all rewards of a rank share. `changed` guards them, and the queues that use them."""

    def __init__(self, concurrency: int = 64, calls_per_minute: float | None = None) -> None:
        """`calls_per_minute` is this rank's share of the job's rate."""
        self.changed, self.free_slots = threading.Condition(), concurrency
        self.interval, self.next_start = 60 / calls_per_minute if calls_per_minute else 0.0, 0.0
        self.has_async_reward = False


class CallQueue:
    """The unfinished calls of one reward."""

    def __init__(self, limits: Limits, built_in: bool) -> None:
        self._limits, self._built_in, self.changed = limits, built_in, limits.changed
        self._waiting: deque[Pending] = deque()
        self._unfinished, self._closed = 0, False

    @property
    def finished(self) -> bool:
        return self._closed and not self._unfinished

    @property
    def empty(self) -> bool:
        return not self._waiting

    def add(self, call: Pending) -> None:
        with self.changed:
            self._waiting.append(call)
            self._unfinished += 1
            self.changed.notify_all()

    def close(self) -> None:
        with self.changed:
            self._closed = True
            self.changed.notify_all()

    def wait(self) -> bool:
        """Wait until there is a call to take. Return False once there will be none."""
        with self.changed:
            self.changed.wait_for(lambda: self._waiting or self.finished)
            return bool(self._waiting)

    def take(
        self,
        concurrent: bool = False,
        accepts: Callable[[Pending], bool] = lambda call: True,
        ended: Callable[[], bool] = lambda: False,
    ) -> Pending | None:
        """Wait until the limits let the next call start, and return it. Return None if the taker is to stop.

        A `concurrent` call takes one of the rank's slots. The rate limit counts those calls. If the run has no async
        reward, it counts the calls of the user's other rewards.
        """
        limits = self._limits
        with self.changed:
            while not (self.finished or ended()):
                paced = concurrent or not (self._built_in or limits.has_async_reward)
                if not (self._waiting and accepts(self._waiting[0]) and (limits.free_slots or not concurrent)):
                    self.changed.wait()
                elif paced and (early := limits.next_start - time.monotonic()) > 0:
                    self.changed.wait(early)
                else:
                    limits.next_start = time.monotonic() + limits.interval if paced else limits.next_start
                    call = self._waiting.popleft()
                    call.holds_slot, limits.free_slots = concurrent, limits.free_slots - concurrent
                    return call
        return None

    def put_back(self, calls: Iterable[Pending]) -> None:
        """Have calls that were taken start again, ahead of the others."""
        with self.changed:
            for call in reversed(list(calls)):
                self._release(call)
                self._waiting.appendleft(call)

    def finish(self, call: Pending, outcome: Outcome | Exception) -> None:
        with self.changed:
            self._unfinished -= 1
            self._release(call)
        if isinstance(outcome, Exception):
            call.future.set_exception(outcome)
        else:
            call.future.set_result(outcome)

    def _release(self, call: Pending) -> None:
        self._limits.free_slots += call.holds_slot
        call.holds_slot = False
        self.changed.notify_all()
