"""Calls the reward function on a response, or on a whole group."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from trainer.prompts.stream import Prompt
from trainer.rewards import Score
from trainer.rewards.calls import Outcome
from trainer.rewards.faults import Cause, Fault
from trainer.rewards.pool import RewardPool
from trainer.rewards.text import RewardText


class Call(NamedTuple):
    """All that is needed to score a response or a group, again if need be."""

    prompt: Prompt
    seed: int
    reply: str
    episode_info: Mapping[str, Any] = {}  # added to `extra_info`
    members: tuple["Call", ...] = ()  # of a call for a whole group, in the order of their samples

    @classmethod
    def of_group(cls, members: Sequence["Call"]) -> "Call":
        return cls(members[0].prompt, members[0].seed, "", members=tuple(members))

    @property
    def source(self) -> str:
        """The name under which failures are told apart. A reward may treat each `data_source` differently."""
        return "/".join(dict.fromkeys([self.prompt.source_name, self.prompt.row.data_source]))

    def without_pixels(self) -> "Call":
        members = tuple(member.without_pixels() for member in self.members)
        return self._replace(prompt=replace(self.prompt, images=()), members=members)


@dataclass(frozen=True)
class Verdict:
    """The result of a call."""

    score: Score | None  # None if it could not be scored. For a group, it is the mean
    error: str = ""  # then the reason
    cause: Cause = Cause.UNKNOWN  # and what that says about an outage
    members: tuple[Score, ...] = ()  # of a group

    def split(self, responses: int) -> list["Verdict"]:
        """Return the verdict on each response of the call."""
        return [Verdict(score) for score in self.members] or [self] * responses


# Starts a call. It must not block, because the engine goes on generating other responses.
Scorer = Callable[[Call], Future[Verdict]]


def by_source(scorers: Mapping[str, Scorer]) -> Scorer:
    """Return a scorer that passes each call to the one for its `Prompt.source`."""
    return lambda call: scorers[call.prompt.source](call)


@dataclass(frozen=True)
class RewardScorer:
    """A `Scorer` that runs the reward function in a worker process."""

    pool: RewardPool
    reward_kwargs: Mapping[str, Any]
    text: RewardText

    def __call__(self, call: Call) -> Future[Verdict]:
        every = [self._arguments(each) for each in call.members or [call]]
        arguments = {f"{name}s": [each[name] for each in every] for name in every[0]} if call.members else every[0]
        result: Future[Verdict] = Future()

        def finish(done: Future[Outcome]) -> None:
            if error := done.exception():
                result.set_exception(error)
            elif isinstance(outcome := done.result(), Fault):
                result.set_result(Verdict(None, str(outcome), outcome.cause))
            elif isinstance(outcome, list):
                mean = Score(statistics.mean(score.reward for score in outcome))
                result.set_result(Verdict(mean, members=tuple(outcome)))
            else:
                result.set_result(Verdict(outcome))

        messages = call.prompt.row.messages
        self.pool.submit(arguments | dict(self.reward_kwargs), call.seed, messages).add_done_callback(finish)
        return result

    def _arguments(self, call: Call) -> dict[str, Any]:
        row = call.prompt.row
        as_in_verl: dict[str, Any] = {"num_turns": None, "rollout_reward_scores": {}}
        return {
            "data_source": row.data_source,
            "solution_str": self.text.opening(call.prompt.tokens, row.messages) + call.reply,
            "ground_truth": row.ground_truth,
            "extra_info": as_in_verl | dict(call.episode_info) | row.extra_info,
        }
