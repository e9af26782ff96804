"""The interface of an environment. Every shape that users may write is adapted to it."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from trainer.data.messages import Message
from trainer.data.rows import Row
from trainer.rewards import Score
from trainer.rewards.faults import Fault


@dataclass(frozen=True)
class ToolCall:
    """A call that the policy has written."""

    name: str
    arguments: dict[str, Any]
    error: str = ""  # why the call could not be parsed. No tool runs then, and this is its result
    id: str = field(default="", compare=False)  # if the policy writes one, which the call's result must repeat


@dataclass(frozen=True)
class StepResult:
    """An environment's answer to a reply."""

    observation: list[Message]  # one `tool` message with a `name` for each call in order, or a game's messages
    reward: float = 0.0
    done: bool = False
    truncated: bool = False  # the environment's own limit has ended the episode; `done` is then true as well
    tool_rewards: list[float] = field(default_factory=list)  # of verl's tools. As in verl, only `reward` reads them


@dataclass(frozen=True)
class Description:
    """What is the same for all episodes of a run."""

    tools: list[dict[str, Any]]  # their schemas, in OpenAI's format
    takes_text: bool  # the environment has `step`, so a reply without a tool call does not end the episode
    replay: bool = True  # false if it has side effects, so that recorded replies must not be given to it again


class EnvironmentFaultError(Exception):
    """A failure of the infrastructure, for which the policy is not to blame. The environment is useless afterwards."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault


class Environment(Protocol):
    """The task of one episode.

    No method blocks, because the engine goes on generating for other episodes. A method is called only when the
    previous future is done. A future may raise `EnvironmentFaultError`.
    """

    def reset(self) -> Future[list[Message]]:
        """Begin the episode, and return the messages of its prompt. They may be the row's own."""

    def step(self, reply: str, calls: Sequence[ToolCall]) -> Future[StepResult]:
        """Run the calls if there are any, and otherwise give the reply to the environment."""

    def finish(self) -> Future[Score]:
        """End the episode, and return the reward that is added to those of its steps."""

    def close(self) -> None:
        """Free what the episode holds. It may be called at any time."""


class Environments(Protocol):
    """Makes the environment of each episode."""

    @property
    def description(self) -> Description: ...

    def open(self, row: Row, seed: int) -> Environment:
        """Return a new instance. All episodes of a group get the same seed, so that they play the same game."""
