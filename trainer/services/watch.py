"""Tells a rank whether a service went away during one of its calls, and when the call can be repeated.

It goes by what the supervisors have seen, and not by the call's error. Every client reports a lost connection in
another way, and users' code may catch the error.
"""

import contextlib
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from trainer.core.errors import ServiceError
from trainer.runtime.monitor import Monitor
from trainer.services.board import Board, State

BUSY_SECONDS, AWAY_SECONDS, IDLE_SECONDS = 0.02, 0.25, 1.0  # between two looks at the boards

Mark = tuple[int, ...]  # the epoch of each service


@dataclass
class _Review:
    mark: Mark
    failed: bool
    dropped: Future[bool]
    questions: Sequence[int] = ()  # its number on each board, once it has been asked


class Watch:
    """One rank's view of the services that it uses. Creating it waits until all are ready, or raises ServiceError."""

    def __init__(self, boards: Sequence[Board], monitor: Monitor) -> None:
        self._boards, self._monitor = boards, monitor
        while not self._all_ready(states := self._read()):
            for state in filter(lambda each: each.error, states):
                raise ServiceError(state.error)
            monitor.heartbeat()  # a service's start has a time limit of its own
            time.sleep(5 * BUSY_SECONDS)
        self._new: list[_Review] = []
        self._lock, self._woken, self._closed = threading.Lock(), threading.Event(), False
        self._thread = threading.Thread(target=self._run, daemon=True, name="services")
        self._thread.start()

    def review(self, mark: Mark, failed: bool) -> Future[bool]:
        """Return whether a service has been away since `self.mark` was `mark`, as soon as all are ready again.

        After a call that has `failed`, the services must also answer, and not only listen. If one does not come back,
        the future never ends, and the run is asked to stop.
        """
        review = _Review(mark, failed, Future())
        with self._lock:
            self._new.append(review)
        self._woken.set()
        return review.dropped

    def close(self) -> None:
        self._closed = True
        self._woken.set()
        self._thread.join()

    def _run(self) -> None:
        waiting: list[_Review] = []
        with contextlib.suppress(RuntimeError):  # the store goes with rank 0
            while not self._closed:
                self._woken.clear()
                waiting += self._ask()
                ready = self._all_ready(states := self._read())
                waiting = [review for review in waiting if not (ready and self._conclude(review, states))]
                if waiting:
                    self._wait_or_give_up(states)
                    time.sleep(BUSY_SECONDS if ready else AWAY_SECONDS)
                else:
                    self._woken.wait(IDLE_SECONDS)

    def _ask(self) -> list[_Review]:
        with self._lock:
            reviews, self._new = self._new, []
        doubt = any(review.failed for review in reviews)
        questions = [board.ask(doubt) for board in self._boards] if reviews else []
        for review in reviews:
            review.questions = questions
        return reviews

    def _conclude(self, review: _Review, states: Sequence[State]) -> bool:
        if any(state.answered < question for state, question in zip(states, review.questions, strict=True)):
            return False
        review.dropped.set_result(review.mark != self.mark)
        return True

    def _wait_or_give_up(self, states: Sequence[State]) -> None:
        """A service that will not come back ends the run only here, where a call needs it."""
        if self._monitor.stop_requested:
            return
        for board, state in zip(self._boards, states, strict=True):
            if state.error and board.is_first_to_report():
                self._monitor.stop_with(ServiceError(state.error))
        self._monitor.heartbeat()

    def _read(self) -> list[State]:
        states = [board.read() for board in self._boards]
        self.mark: Mark = tuple(state.epoch for state in states)
        return states

    @staticmethod
    def _all_ready(states: Sequence[State]) -> bool:
        return all(state.ready for state in states)
