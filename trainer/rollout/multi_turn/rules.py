"""The course of an episode with tools or an environment: its turns and its limits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from trainer.config import Config
from trainer.data.messages import Message
from trainer.data.rendering import RowError
from trainer.environments.protocol import Environment, Environments, ToolCall
from trainer.prompts.stream import Prompt
from trainer.records.samples import End
from trainer.rewards.faults import Fault
from trainer.rollout.engine import Completion, Sampling
from trainer.rollout.episode import Episode, Transcript, Turn
from trainer.rollout.multi_turn.course import Course, DivergedError, Steps, as_saved

Tools = list[dict[str, Any]] | None


class Seams(Protocol):
    """Makes the tokens that are inserted between two turns of the policy."""

    def shortened(self, observation: list[Message]) -> list[Message]: ...

    def between(
        self, last_token: int, calls: Sequence[ToolCall], observation: list[Message], tools: Tools
    ) -> list[int]: ...


class _OutOfAllowanceError(Exception):
    """The episode must be left unfinished for now."""


@dataclass(frozen=True)
class Rules(Course):
    """The episodes of a source with tools or an environment."""

    config: Config
    environments: Environments
    seams: Seams
    # Finds the calls from a turn's context, its tokens and the tools' schemas. It is None if there are no tools.
    parse_calls: Callable[[list[int], list[int], Any], list[ToolCall]] | None
    encode_prompt: Callable[[Prompt, list[Message]], Prompt]  # with other messages than its row's
    decode: Callable[[list[int]], str]
    longest: int  # the most tokens of a prompt and its response together

    @property
    def replays(self) -> bool:
        return self.environments.description.replay

    def _try(self, episode: Episode, transcript: Transcript, sampling: Sampling) -> Steps[None]:
        still_open, episode.environment = episode.environment, None
        environment = still_open or self.environments.open(episode.prompt.row, episode.environment_seed)
        try:
            yield from self._play(episode, transcript, environment, sampling, bool(still_open))
        except _OutOfAllowanceError:
            episode.environment, episode.unfinished = environment, True
        except RowError as error:  # another try would make the same prompt
            transcript.end = End.FAILED
            transcript.fault = Fault(f"the prompt that `reset` has made cannot be used: {error}")
        finally:
            if not episode.environment:
                environment.close()

    def _play(
        self, episode: Episode, transcript: Transcript, environment: Environment, sampling: Sampling, begun: bool
    ) -> Steps[None]:
        """`begun` says that the environment has already been given the recorded turns."""
        if not begun:
            opening = yield environment.reset()
            if not episode.sample.response:
                self._open(episode, transcript, opening)
            elif as_saved(opening) != transcript.opening:
                raise DivergedError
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
        sample, transcript.opening = episode.sample, as_saved(opening)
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
                raise DivergedError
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
