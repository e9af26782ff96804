"""The interface of a player, which generates responses, and the players for single turns and for mixtures."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from trainer.core.errors import Stop
from trainer.rollout.engine import Generation, InferenceEngine, Sampling
from trainer.rollout.episode import Episode
from trainer.rollout.scoring import Call

if TYPE_CHECKING:  # `preview` plays episodes where there is no torch
    from trainer.runtime.distributed import ControlGroup
    from trainer.runtime.monitor import Monitor

Ended = Callable[[Episode], None]


class Player(Protocol):
    """Fills in the samples of episodes."""

    def play(
        self, engine: InferenceEngine, episodes: Sequence[Episode], sampling: Sampling, ended: Ended, keep_cache: bool
    ) -> int:
        """Play this rank's episodes, and pass each to `ended` as soon as it can be scored.

        One that uses up its `allowance` is left unfinished, and a later call continues it. With `keep_cache`, the
        engine's cache from the last call may be used. Return the decode steps. This is collective, as are its errors.
        """

    def review(self, episodes: Sequence[Episode]) -> None:
        """Report what went wrong in some episodes that have ended. This is collective, and so are its errors."""

    def reward_call(self, episode: Episode) -> Call:
        """Return what the reward function is given about an episode that has ended."""

    def response_text(self, episode: Episode) -> str:
        """Return what the policy has written."""


@dataclass(frozen=True)
class SingleTurn:
    """Generates one response to each prompt."""

    decode: Callable[[list[int]], str]  # the text of a response, as the reward is to see it
    world: "ControlGroup"
    monitor: "Monitor"
    decode_of: Mapping[str, Callable[[list[int]], str]] = field(default_factory=dict)  # by source, where that differs

    def play(
        self, engine: InferenceEngine, episodes: Sequence[Episode], sampling: Sampling, ended: Ended, keep_cache: bool
    ) -> int:
        """A stop discards all responses, because the other requests of a batch affect the last bits of each one."""
        waiting = {episode.sample.id: episode for episode in episodes}
        requests = [e.request(id, e.limited(sampling), written=len(e.sample.response)) for id, e in waiting.items()]
        generation = Generation(engine, requests, self.monitor.keep_going, keep_cache)
        for completion in generation:
            episode = waiting.pop(completion.id)
            episode.take(completion, episode.limited(sampling).max_new_tokens - len(episode.sample.response))
            if not episode.unfinished:
                episode.sample.truncated = completion.truncated
                ended(episode)
        if self.world.any(bool(waiting))[0]:
            raise Stop
        return generation.steps

    def review(self, episodes: Sequence[Episode]) -> None:
        pass

    def reward_call(self, episode: Episode) -> Call:
        return Call(episode.prompt, episode.seed("reward"), self.response_text(episode))

    def response_text(self, episode: Episode) -> str:
        return self.decode_of.get(episode.prompt.source, self.decode)(episode.sample.response)


@dataclass(frozen=True)
class Mixed:
    """Plays the episodes of the sources with several turns, and then generates for the other sources.

    The single turns are a batch of their own, so that the timing of the environments cannot affect their rounding.
    """

    multi_turn: Player
    single_turn: Player
    multi_turn_sources: Collection[str]

    def play(
        self, engine: InferenceEngine, episodes: Sequence[Episode], sampling: Sampling, ended: Ended, keep_cache: bool
    ) -> int:
        return sum(
            player.play(engine, [e for e in episodes if self._of(e) is player], sampling, ended, keep_cache=False)
            for player in (self.multi_turn, self.single_turn)
        )

    def review(self, episodes: Sequence[Episode]) -> None:
        for player in (self.multi_turn, self.single_turn):
            player.review([episode for episode in episodes if self._of(episode) is player])

    def reward_call(self, episode: Episode) -> Call:
        return self._of(episode).reward_call(episode)

    def response_text(self, episode: Episode) -> str:
        return self._of(episode).response_text(episode)

    def _of(self, episode: Episode) -> Player:
        return self.multi_turn if episode.prompt.source in self.multi_turn_sources else self.single_turn


def decode_reply(decode: Callable[[list[int]], str], stop_tokens: Collection[int], tokens: list[int]) -> str:
    """Return the text of sampled tokens without their stop token. A stop string is a part of the text."""
    return decode(tokens[:-1] if tokens[-1] in stop_tokens else tokens)
