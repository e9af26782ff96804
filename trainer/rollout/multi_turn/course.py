"""What every episode of several turns has in common: its retries and replays, and what its reward is given.

An episode is written as a generator, which yields whatever it has to wait for. It yields a `Request` and is sent the
completion, or it yields a future and is sent the result. The scheduler decides when each episode goes on.
"""

import abc
import json
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from trainer import rewards
from trainer.config import Config
from trainer.data.messages import Message
from trainer.environments.protocol import EnvironmentFaultError
from trainer.records.samples import End
from trainer.rewards.calls import TIMED_OUT
from trainer.rewards.faults import Cause
from trainer.rollout.engine import Request, Sampling
from trainer.rollout.episode import Episode, Transcript
from trainer.rollout.scoring import Call

RETRY_PAUSES = (0.1, 0.3, 1.0, 2.0)  # in seconds. A time-out is retried only once, since each try takes long

type Steps[Result] = Generator[Request | Future[Any], Any, Result]


class DivergedError(Exception):
    """A new instance of the user's code has answered a recorded reply in another way than the first did."""


class Course(abc.ABC):
    """How the episodes of a source are played. A subclass makes one try, and this class repeats it."""

    config: Config
    decode: Callable[[list[int]], str]

    @property
    @abc.abstractmethod
    def replays(self) -> bool:
        """Whether the user's code may be given recorded replies again, because it has no side effects."""

    @abc.abstractmethod
    def _try(self, episode: Episode, transcript: Transcript, sampling: Sampling) -> Steps[None]:
        """Replay the recorded turns if need be, and play on. May raise `DivergedError` or `EnvironmentFaultError`."""

    def steps(self, episode: Episode, sampling: Sampling) -> Steps[None]:
        """Play an episode to its end, or until it has used up its allowance."""
        transcript = episode.transcript = episode.transcript or Transcript()
        transcript.end, transcript.fault, episode.unfinished, pauses = None, None, False, list(RETRY_PAUSES)
        if not (episode.environment or self.can_replay(transcript)):
            _start_again(episode, transcript)
        while True:
            try:
                return (yield from self._try(episode, transcript, sampling))
            except DivergedError:
                _start_again(episode, transcript)
                continue
            except EnvironmentFaultError as error:
                fault = error.fault
            if fault.cause is Cause.RESTART:  # it uses up no try, and is handled as a preemption is
                if not self.can_replay(transcript):
                    _start_again(episode, transcript)
                continue
            if not (pauses and self.can_replay(transcript)) or fault.cause is Cause.COMPUTING:
                transcript.end, transcript.fault = End.FAILED, fault
                return None
            yield _timer(pauses.pop(0))
            pauses = [] if TIMED_OUT in fault else pauses

    def can_replay(self, transcript: Transcript) -> bool:
        """Return whether a new instance can take over the episode without repeating a side effect."""
        return self.replays or not transcript.turns

    def reward_call(self, episode: Episode) -> Call:
        """As in verl, a user's reward reads the whole response. A built-in one reads only the last turn.

        Of an agent's episode, the response is that of the branch with the last turn.
        """
        transcript = episode.transcript
        assert transcript
        last = transcript.turns[-1]
        sample = episode.sample.branch(last.exchange.branch if last.exchange else 0)
        start = last.start if self.config.reward in rewards.BUILT_IN else 0
        row = episode.prompt.row._replace(messages=transcript.opening)
        prompt = replace(episode.prompt, row=row, tokens=sample.prompt + sample.response[:start])
        info = {
            "num_turns": 2 * len(transcript.turns),  # verl counts the prompt and the observations too
            "tool_rewards": [reward for result in transcript.results for reward in result.tool_rewards],
            "conversation": transcript.conversation,
        }
        return Call(prompt, episode.seed("reward"), self.decode(sample.response[start:]), info)


def as_saved(messages: list[Message]) -> list[Message]:
    """Return the messages as they would be read back from a file. A row's may hold tuples or dates."""
    return list(json.loads(json.dumps(messages, default=str)))


def _start_again(episode: Episode, transcript: Transcript) -> None:
    transcript.turns, transcript.open_turn, transcript.restarted = [], None, True
    episode.sample.response, episode.sample.rollout_logprobs, episode.sample.loss_mask = [], None, None
    episode.sample.kept = episode.sample.routes = episode.sample.lags = None
    episode.sample.branches = []


def _timer(seconds: float) -> Future[None]:
    future: Future[None] = Future()
    timer = threading.Timer(seconds, future.set_result, [None])
    timer.daemon = True
    timer.start()
    return future
