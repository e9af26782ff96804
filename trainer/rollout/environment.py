"""The interface of an environment, and the one for tasks with a single response."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from trainer.prompts.stream import Prompt
from trainer.rewards import Score
from trainer.rewards.faults import Cause, Fault
from trainer.rewards.pool import Outcome, RewardPool
from trainer.rewards.text import RewardText


@dataclass(frozen=True)
class StepResult:
    """An environment's answer to a reply."""

    score: Score | None  # None if the reply could not be scored
    error: str = ""  # then the reason
    cause: Cause = Cause.UNKNOWN  # and what that says about an outage


class Environment(Protocol):
    """The task of one episode."""

    def reset(self) -> Prompt:
        """Begin the episode, and return what the policy is asked."""

    def step(self, reply: str) -> Future[StepResult]:
        """Take the policy's reply. It must not block, because the engine goes on generating for other episodes.

        After a failure, new environments with the same prompts and seeds are given this reply and earlier ones again.
        """


# Makes the environment of one episode, from a drawn prompt and a seed of the episode's own.
EnvironmentFactory = Callable[[Prompt, int], Environment]


@dataclass(frozen=True)
class SingleTurn:
    """Asks a row's prompt, and scores the reply with the run's reward function in a worker process."""

    pool: RewardPool
    reward_kwargs: Mapping[str, Any]
    text: RewardText
    prompt: Prompt
    seed: int

    def reset(self) -> Prompt:
        return self.prompt

    def step(self, reply: str) -> Future[StepResult]:
        row = self.prompt.row
        arguments = {
            "data_source": row.data_source,
            "solution_str": self.text.opening(self.prompt.tokens, row.messages) + reply,
            "ground_truth": row.ground_truth,
            "extra_info": {"num_turns": None, "rollout_reward_scores": {}} | row.extra_info,  # as verl passes them
        }
        result: Future[StepResult] = Future()

        def finish(call: Future[Outcome]) -> None:
            if error := call.exception():
                result.set_exception(error)
            elif isinstance(outcome := call.result(), Fault):
                result.set_result(StepResult(None, str(outcome), outcome.cause))
            else:
                result.set_result(StepResult(outcome))

        self.pool.submit(arguments | dict(self.reward_kwargs), self.seed).add_done_callback(finish)
        return result
