"""Calls the reward function on a response."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainer.prompts.stream import Prompt
from trainer.rewards import Score
from trainer.rewards.faults import Cause, Fault
from trainer.rewards.pool import Outcome, RewardPool
from trainer.rewards.text import RewardText


class Call(NamedTuple):
    """All that is needed to score a response, again if need be."""

    prompt: Prompt
    seed: int
    reply: str
    episode_info: Mapping[str, Any] = {}  # added to `extra_info`

    @property
    def source(self) -> str:
        return self.prompt.row.data_source


@dataclass(frozen=True)
class Verdict:
    """The result of scoring a response."""

    score: Score | None  # None if it could not be scored
    error: str = ""  # then the reason
    cause: Cause = Cause.UNKNOWN  # and what that says about an outage


# Starts a call. It must not block, because the engine goes on generating other responses.
Scorer = Callable[[Call], Future[Verdict]]


@dataclass(frozen=True)
class RewardScorer:
    """A `Scorer` that runs the reward function in a worker process."""

    pool: RewardPool
    reward_kwargs: Mapping[str, Any]
    text: RewardText

    def __call__(self, call: Call) -> Future[Verdict]:
        row = call.prompt.row
        as_in_verl: dict[str, Any] = {"num_turns": None, "rollout_reward_scores": {}}
        arguments = {
            "data_source": row.data_source,
            "solution_str": self.text.opening(call.prompt.tokens, row.messages) + call.reply,
            "ground_truth": row.ground_truth,
            "extra_info": as_in_verl | dict(call.episode_info) | row.extra_info,
        }
        result: Future[Verdict] = Future()

        def finish(done: Future[Outcome]) -> None:
            if error := done.exception():
                result.set_exception(error)
            elif isinstance(outcome := done.result(), Fault):
                result.set_result(Verdict(None, str(outcome), outcome.cause))
            else:
                result.set_result(Verdict(outcome))

        self.pool.submit(arguments | dict(self.reward_kwargs), call.seed).add_done_callback(finish)
        return result
