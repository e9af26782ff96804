"""The interface of a player, which generates a round's responses, and the player for tasks with a single turn."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from trainer.core.errors import Stop
from trainer.rollout.engine import InferenceEngine, Request, Sampling, generate
from trainer.rollout.episode import Episode
from trainer.rollout.scoring import Call

if TYPE_CHECKING:  # `preview` plays episodes where there is no torch
    from trainer.runtime.distributed import ControlGroup
    from trainer.runtime.monitor import Monitor


class Player(Protocol):
    """Fills in the samples of episodes."""

    def play(
        self, engine: InferenceEngine, episodes: Sequence[Episode], sampling: Sampling, ended: Callable[[Episode], None]
    ) -> None:
        """Play this rank's episodes, and pass each to `ended` as soon as it can be scored.

        This is collective, and so are its errors.
        """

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

    def play(
        self, engine: InferenceEngine, episodes: Sequence[Episode], sampling: Sampling, ended: Callable[[Episode], None]
    ) -> None:
        """A stop discards all responses, because the other requests of a batch affect the last bits of each one."""
        waiting = {episode.sample.id: episode for episode in episodes}
        requests = [
            Request(id, e.sample.prompt, e.seed("sample"), sampling, e.sample.images) for id, e in waiting.items()
        ]
        for completion in generate(engine, requests, self.monitor.keep_going):
            episode = waiting.pop(completion.id)
            completion.add_to(episode.sample)
            episode.sample.truncated = completion.truncated
            ended(episode)
        if self.world.any(bool(waiting))[0]:
            raise Stop

    def reward_call(self, episode: Episode) -> Call:
        return Call(episode.prompt, episode.seed("reward"), self.response_text(episode))

    def response_text(self, episode: Episode) -> str:
        return self.decode(episode.sample.response)


def decode_reply(decode: Callable[[list[int]], str], stop_tokens: Collection[int], tokens: list[int]) -> str:
    """Return the text of sampled tokens without their stop token. A stop string is a part of the text."""
    return decode(tokens[:-1] if tokens[-1] in stop_tokens else tokens)
