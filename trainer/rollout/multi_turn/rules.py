"""The course of one episode: its turns, its limits, and its retries and replays.

It is written as a generator, which yields whatever it has to wait for. It yields a `Request` and is sent the
completion, or it yields a future and is sent the result. The scheduler decides when each episode goes on.
"""

import json
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, Protocol

from trainer import rewards
from trainer.config import Config
from trainer.data.messages import Message
from trainer.data.rendering import RowError
from trainer.environments.protocol import Environment, EnvironmentFaultError, Environments, ToolCall
from trainer.prompts.stream import Prompt
from trainer.records.samples import End
from trainer.rewards.calls import TIMED_OUT
from trainer.rewards.faults import Cause, Fault
from trainer.rollout.engine import Completion, Request, Sampling
from trainer.rollout.episode import Episode, Transcript, Turn
from trainer.rollout.scoring import Call

RETRY_PAUSES = (0.1, 0.3, 1.0, 2.0)  # in seconds. A time-out is retried only once, since each try takes long

type Steps[Result] = Generator[Request | Future[Any], Any, Result]
Tools = list[dict[str, Any]] | None


class Seams(Protocol):
    """Makes the tokens that are inserted between two turns of the policy."""

    def shortened(self, observation: list[Message]) -> list[Message]: ...

    def between(
        self, last_token: int, calls: Sequence[ToolCall], observation: list[Message], tools: Tools
    ) -> list[int]: ...


class _DivergedError(Exception):
    """A new instance of the environment has answered a recorded reply in another way than the first did."""


class _OutOfAllowanceError(Exception):
    """The episode must be left unfinished for now."""


@dataclass(frozen=True)
class Rules:
    """What all episodes of a source have in common."""

    config: Config
    environments: Environments
    seams: Seams
    # Finds the calls from a turn's context, its tokens and the tools' schemas. It is None if there are no tools.
    parse_calls: Callable[[list[int], list[int], Any], list[ToolCall]] | None
    encode_prompt: Callable[[Prompt, list[Message]], Prompt]  # with other messages than its row's
    decode: Callable[[list[int]], str]
    longest: int  # the most tokens of a prompt and its response together

    def steps(self, episode: Episode, sampling: Sampling) -> Steps[None]:
        """Play an episode to its end, or until it has used up its allowance.

        If it has turns already but no open environment, they are first replayed into a new one.
        """
        transcript = episode.transcript = episode.transcript or Transcript()
        transcript.end, transcript.fault, pauses = None, None, list(RETRY_PAUSES)
        still_open, episode.environment, episode.unfinished = episode.environment, None, False
        if not (still_open or self.can_replay(transcript)):
            _start_again(episode, transcript)
        while True:
            environment = still_open or self.environments.open(episode.prompt.row, episode.environment_seed)
            try:
                return (yield from self._play(episode, transcript, environment, sampling, bool(still_open)))
            except _OutOfAllowanceError:
                episode.environment, episode.unfinished = environment, True
                return None
            except _DivergedError:
                _start_again(episode, transcript)
                continue
            except RowError as error:
                fault, pauses = Fault(f"the prompt that `reset` has made cannot be used: {error}"), []
            except EnvironmentFaultError as error:
                fault = error.fault
            finally:
                still_open = None
                if not episode.environment:
                    environment.close()
            if fault.cause is Cause.RESTART:  # it uses up no try, and is handled as a preemption is
                if not self.can_replay(transcript):
                    _start_again(episode, transcript)
                continue
            if not (pauses and self.can_replay(transcript)) or fault.cause is Cause.COMPUTING:
                transcript.end, transcript.fault = End.FAILED, fault
                return None
            yield _timer(pauses.pop(0))
            pauses = [] if TIMED_OUT in fault else pauses

    def reward_call(self, episode: Episode) -> Call:
        """As in verl, a user's reward reads the whole response. A built-in one reads only the last turn."""
        transcript, sample = episode.transcript, episode.sample
        assert transcript
        start = transcript.turns[-1].start if self.config.reward in rewards.BUILT_IN else 0
        row = episode.prompt.row._replace(messages=transcript.opening)
        prompt = replace(episode.prompt, row=row, tokens=sample.prompt + sample.response[:start])
        info = {
            "num_turns": 2 * len(transcript.turns),  # verl counts the prompt and the observations too
            "tool_rewards": [reward for result in transcript.results for reward in result.tool_rewards],
            "conversation": transcript.conversation,
        }
        return Call(prompt, episode.seed("reward"), self.decode(sample.response[start:]), info)

    def can_replay(self, transcript: Transcript) -> bool:
        """Return whether a new environment can take over the episode without repeating a side effect."""
        return self.environments.description.replay or not transcript.turns

    def _play(
        self, episode: Episode, transcript: Transcript, environment: Environment, sampling: Sampling, begun: bool
    ) -> Steps[None]:
        """`begun` says that the environment has already been given the recorded turns."""
        if not begun:
            opening = yield environment.reset()
            if not episode.sample.response:
                self._open(episode, transcript, opening)
            elif _as_saved(opening) != transcript.opening:
                raise _DivergedError
        end = yield from self._turns(episode, transcript, environment, sampling, len(transcript.turns) * begun)
        transcript.final_score = yield environment.finish()
        transcript.end, episode.sample.truncated = end, end in (End.LENGTH, End.MAX_EPISODE_TOKENS)

    def _open(self, episode: Episode, transcript: Transcript, opening: list[Message]) -> None:
        prompt = episode.prompt
        prompt = prompt if opening == prompt.row.messages else self.encode_prompt(prompt, opening)
        if not 0 < len(prompt.tokens) < self.longest:
            raise RowError(
                f"it has {len(prompt.tokens)} tokens, and a whole episode can have {self.longest}; shorten it, or "
                "raise data.max_prompt_tokens"
            )
        sample, transcript.opening = episode.sample, _as_saved(opening)
        sample.prompt, sample.images = prompt.tokens, prompt.images

    def _turns(
        self, episode: Episode, transcript: Transcript, environment: Environment, sampling: Sampling, first: int
    ) -> Steps[End]:
        """Alternate between the policy and the environment, and return why that has ended."""
        for number in range(first, self.config.rollout.max_turns):
            recorded = number < len(transcript.turns)
            if not recorded and not (yield from self._generate(episode, transcript, sampling)):
                return End.MAX_EPISODE_TOKENS
            turn = transcript.turns[number]
            if not (turn.calls or self.environments.description.takes_text):
                if not turn.cut_off:
                    return End.STOP
                return End.LENGTH if self._room(episode) > 0 else End.MAX_EPISODE_TOKENS
            result = yield environment.step(turn.reply, turn.calls)
            result = replace(result, observation=self.seams.shortened(result.observation))
            if turn.result not in (None, result):
                raise _DivergedError
            turn.result = result
            if result.done:
                return End.TRUNCATED if result.truncated else End.DONE
        return End.MAX_TURNS

    def _generate(self, episode: Episode, transcript: Transcript, sampling: Sampling) -> Steps[bool]:
        """Add a turn of the policy, and return whether there was room for one.

        The last observation joins the sample only together with the turn, so a sample always ends in sampled tokens.
        """
        sample, number, tools = episode.sample, len(transcript.turns), episode.prompt.row.tools
        inserted = []
        if number and transcript.open_turn is None and (last := transcript.turns[-1]).result:
            inserted = self.seams.between(sample.response[-1], last.calls, last.result.observation, tools)
        if (room := self._room(episode) - len(inserted)) < 1:
            return False
        if episode.round_tokens == episode.allowance:
            raise _OutOfAllowanceError
        written = 0 if transcript.open_turn is None else len(sample.response) - transcript.open_turn
        start = len(sample.response) + len(inserted) - written
        limited = replace(sampling, max_new_tokens=min(episode.limited(sampling).max_new_tokens, written + room))
        request_id = number << 32 | sample.id  # each turn has its own
        reply: Completion = yield episode.request(request_id, limited, [number], inserted, written)

        episode.take(reply, limited.max_new_tokens - written, inserted)
        sample.loss_mask = [*(sample.loss_mask or ()), *[False] * len(inserted), *[True] * len(reply.tokens)]
        transcript.open_turn = start if episode.unfinished else None
        if episode.unfinished:
            raise _OutOfAllowanceError
        context, tokens = sample.prompt + sample.response[:start], sample.response[start:]
        calls = self.parse_calls(context, tokens, tools) if self.parse_calls and not reply.truncated else []
        transcript.turns.append(Turn(self.decode(tokens), calls, start, reply.truncated))
        return True

    def _room(self, episode: Episode) -> int:
        """Return how many more tokens the episode may have."""
        sample = episode.sample
        return min(self.config.response_tokens(episode.split), self.longest - len(sample.prompt)) - len(sample.response)


def _as_saved(messages: list[Message]) -> list[Message]:
    """Return the messages as they would be read back from a file. A row's may hold tuples or dates."""
    return list(json.loads(json.dumps(messages, default=str)))


def _start_again(episode: Episode, transcript: Transcript) -> None:
    transcript.turns, transcript.open_turn, transcript.restarted = [], None, True
    episode.sample.response, episode.sample.rollout_logprobs, episode.sample.loss_mask = [], None, None
    episode.sample.kept = episode.sample.routes = episode.sample.lags = None


def _timer(seconds: float) -> Future[None]:
    future: Future[None] = Future()
    timer = threading.Timer(seconds, future.set_result, [None])
    timer.daemon = True
    timer.start()
    return future
