"""What a rank and its environment processes send to each other."""

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainer.data.messages import Message
from trainer.environments.specs import Command, Target

# An order to the template process: what to do, and the number of the episode's process. A socket comes with `FORK`.
ORDER = struct.Struct("!cQ")
FORK, KILL = b"f", b"k"
INTERRUPTED = "was interrupted by SIGTERM or SIGUSR2, which may have killed a process that it had started"


@dataclass(frozen=True)
class Plan:
    """What the template process loads."""

    environment: Target | None
    environment_kwargs: dict[str, Any]
    tools: list[Target]
    rewarded: bool  # the run has a reward function, or needs no rewards
    max_turns: int
    timeout: float
    agent: Target | Command | None = None


@dataclass(frozen=True)
class Task:
    """What an episode's process is told about its row."""

    messages: list[Message]
    columns: dict[str, Any]
    tools_kwargs: Any
    seed: int


class Access(NamedTuple):
    """How an agent reaches the policy."""

    base_url: str
    api_key: str
    model: str


class Request(NamedTuple):
    """A call to an episode's process. `action` is `construct`, `reset`, `step`, `tool`, `get_reward` or `agent`."""

    action: str
    value: Any = None  # the task, the reply, the tool call or the access

    @property
    def who(self) -> str:
        """The user's code that this request runs, as a fault names it."""
        if self.action == "tool":
            return f"the tool `{self.value.name:.100}`"
        if self.action == "agent":
            return "the agent"
        return "the environment's " + ("constructor" if self.action == "construct" else f"`{self.action}`")


class ToolResult(NamedTuple):
    text: str
    reward: float | None = None
    failed: bool = False


def failure(problem: str) -> ToolResult:
    """Return the result that tells the model what was wrong with its call."""
    return ToolResult(f"Error: {problem}", failed=True)


def tool_timed_out(name: str, timeout: float) -> ToolResult:
    return failure(f"`{name}` did not finish within {timeout:g} seconds.")


def timed_out(request: Request, timeout: float) -> str:
    return f"{request.who} gave no result within scoring.timeout_seconds={timeout:g}"
