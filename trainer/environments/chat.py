"""The interface of an agent. Where an environment answers the policy's replies, an agent asks for them."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from trainer.data.messages import Message
from trainer.data.rows import Row
from trainer.environments.protocol import Description, ToolCall
from trainer.rewards import Score

MODEL = "policy"  # the model's name at the endpoint
CONTEXT_FULL = "context_length_exceeded"  # the code by which OpenAI's clients know that error


@dataclass(frozen=True)
class ChatCall:
    """What an agent asks of the policy."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    may_call_tools: bool = True
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    overridden: tuple[str, ...] = ()  # the names of its settings that are not obeyed


@dataclass(frozen=True)
class ChatReply:
    """A turn of the policy, as the agent gets it."""

    id: str
    content: str
    reasoning: str
    calls: list[ToolCall]
    cut_off: bool
    prompt_tokens: int
    completion_tokens: int


class RefusalError(Exception):
    """A call that gets an error instead of a reply. `code` and `status` are those of OpenAI's API."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.code, self.status = code, status


class Agent(Protocol):
    """One run of the user's agent. No method blocks."""

    def next(self) -> Future[ChatCall | Score]:
        """Return the agent's next call, or its reward once it has ended. May raise `EnvironmentFaultError`.

        The first use starts the agent. Each call must be answered before this is used again.
        """

    def answer(self, answer: ChatReply | RefusalError) -> None:
        """Answer the call that `next` has returned."""

    def close(self) -> None:
        """End the agent, and let its key expire. It may be called at any time."""


class Agents(Protocol):
    """Starts the agent of each episode."""

    @property
    def description(self) -> Description: ...

    def open(self, row: Row, seed: int) -> Agent: ...
