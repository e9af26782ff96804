"""Advances a rank's episodes, each at its own pace or all in lock step, while the engine generates for them."""

import contextlib
import queue
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from trainer.config import Rollout
from trainer.rollout.engine import Completion, Generation, InferenceEngine, Request
from trainer.rollout.multi_turn.course import Steps

# How long a rank with nothing to generate waits for its environments, before it asks its replica's other ranks again.
POLL_SECONDS = 0.02


class Scheduler:
    """Plays some episodes. All ranks of a replica call `run` together, and add their requests at the same step."""

    def __init__(
        self,
        engine: InferenceEngine,
        episodes: Iterable[Steps[None]],
        settings: Rollout,
        keep_going: Callable[[], bool],
    ) -> None:
        self._engine, self._settings, self._keep_going = engine, settings, keep_going
        self._not_begun = deque(episodes)
        # An episode that has begun waits either for the engine or for its environment.
        self._generating: dict[int, Steps[None]] = {}  # by the id of its request
        self._waiting: dict[Future[Any], Steps[None]] = {}
        self._new_requests: list[Request] = []
        self._answered: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()

    def run(self, keep_cache: bool = False) -> bool:
        """Play until all episodes have ended or a stop is requested, and return whether this rank's have all ended."""
        if not keep_cache:
            self._engine.reset_cache()
        try:
            self._loop()
            self._engine.abort()
            return not (self._not_begun or self._generating or self._waiting)
        finally:
            for episode in [*self._generating.values(), *self._waiting.values()]:
                episode.close()

    def _loop(self) -> None:
        idle, lock_step = False, self._settings.lock_step
        while True:
            self._take_answers(POLL_SECONDS if idle else 0)
            stop, generating, waiting = self._engine.any(
                not self._keep_going(), bool(self._generating), bool(self._waiting)
            )
            if stop or not (generating or waiting):
                return
            if idle := waiting if lock_step else not generating:
                continue
            requests, self._new_requests = self._new_requests, []
            if lock_step:
                self._generate_whole_turn(requests)
            else:
                self._generate_until_answered(requests)

    def _generate_until_answered(self, requests: list[Request]) -> None:
        """Step the engine until an environment of the replica has answered, so that its episode can join the batch."""
        self._engine.add(requests)
        for _ in self._engine.ticks(lambda: self._keep_going() and self._answered.empty()):
            self._deliver(self._engine.step())

    def _generate_whole_turn(self, requests: list[Request]) -> None:
        """Generate one batch from an empty cache. A stop discards all of it, so that the next attempt has the same."""
        completions = list(Generation(self._engine, requests, self._keep_going))
        if not self._engine.any(len(completions) < len(requests))[0]:
            self._deliver(completions)

    def _deliver(self, completions: list[Completion]) -> None:
        for completion in completions:
            self._advance(self._generating.pop(completion.id), completion)
        self._begin_more()

    def _take_answers(self, seconds: float) -> None:
        """Advance the episodes whose environments have answered, after waiting up to `seconds` for the first."""
        with contextlib.suppress(queue.Empty):
            answer = self._answered.get(timeout=seconds)
            while True:
                error = answer.exception()
                self._advance(self._waiting.pop(answer), error or answer.result())
                answer = self._answered.get_nowait()
        self._begin_more()

    def _begin_more(self) -> None:
        while self._not_begun and len(self._generating) + len(self._waiting) < self._settings.concurrent_episodes:
            self._advance(self._not_begun.popleft(), None)

    def _advance(self, episode: Steps[None], value: Any) -> None:
        """Give an episode what it has waited for, and note what it waits for next."""
        try:
            wanted = episode.throw(value) if isinstance(value, BaseException) else episode.send(value)
        except StopIteration:
            return
        if isinstance(wanted, Request):
            self._generating[wanted.id] = episode
            self._new_requests.append(wanted)
        else:
            self._waiting[wanted] = episode
            wanted.add_done_callback(self._answered.put)
