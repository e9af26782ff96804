"""The rank's side of agents: each gets a process and a key, and its calls wait here for their replies."""

import asyncio
import math
import secrets
import socket
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from trainer.core import seeds
from trainer.core.proxies import LOOPBACK
from trainer.data.rows import Row
from trainer.environments.chat import MODEL, Agent, ChatCall, ChatReply, RefusalError
from trainer.environments.pool import CLOSED, EnvironmentPool, task_of
from trainer.environments.processes import EpisodeProcess, fault, time_limit
from trainer.environments.protocol import Description
from trainer.environments.requests import Access, Request, Task
from trainer.rewards import Score
from trainer.rewards.calls import TIMED_OUT

BACKLOG = 4096


class Server(Protocol):
    """Serves the endpoint over HTTP, on the pool's thread."""

    async def serve(self, listener: socket.socket) -> None: ...

    async def end(self) -> None: ...


def expired() -> RefusalError:
    message = "The API key is wrong, or its episode has ended. Use the key that the agent is given for each episode."
    return RefusalError(message, "invalid_api_key", 401)


class AgentPool:
    """Implements `Agents` in the processes of an `EnvironmentPool`. The endpoint ends when that pool is closed."""

    def __init__(self, pool: EnvironmentPool, server: Callable[["AgentPool"], Server]) -> None:
        self.pool, self.sessions = pool, dict[str, Session]()  # by their keys
        listener, own = socket.create_server((LOOPBACK, 0), backlog=BACKLOG), server(self)
        self.base_url = f"http://{LOOPBACK}:{listener.getsockname()[1]}/v1"

        async def serve() -> None:
            pool.playing.add(own)
            with listener:
                await own.serve(listener)

        pool.schedule(serve)

    @property
    def description(self) -> Description:
        return self.pool.description

    def open(self, row: Row, seed: int) -> Agent:
        return Session(self, task_of(row, seed))


@dataclass
class _Answer:
    """The answer to a call, which several requests may wait for if the client has sent it again."""

    value: asyncio.Future[ChatReply | RefusalError] = field(default_factory=asyncio.Future)
    listeners: int = 0
    delivered: bool = False


class Session:
    """Implements `Agent`. Apart from the methods of that interface, everything runs on the pool's thread."""

    def __init__(self, agents: AgentPool, task: Task) -> None:
        self._agents, self._pool, self._task = agents, agents.pool, task
        self._key = f"sk-{secrets.token_hex(24)}"
        self._calls: asyncio.Queue[tuple[ChatCall, _Answer]] = asyncio.Queue()
        self._answers: dict[int, list[_Answer]] = {}  # by a digest of the call
        self._current: _Answer | None = None
        self._process: EpisodeProcess | None = None
        self._run: asyncio.Task[Score] | None = None
        self._waiting: asyncio.Task[None] | None = None

    def next(self) -> Future[ChatCall | Score]:
        future: Future[ChatCall | Score] = Future()

        async def wait() -> None:
            self._waiting = asyncio.current_task()
            try:
                future.set_result(await self._next())
            except asyncio.CancelledError:
                future.set_exception(fault(CLOSED))
            except OSError as error:
                future.set_exception(fault(f"the agent's process cannot be started ({error})"))
            except Exception as error:
                future.set_exception(error)

        if not self._pool.schedule(wait):
            future.set_exception(fault(CLOSED))
        return future

    def answer(self, answer: ChatReply | RefusalError) -> None:
        async def give() -> None:
            if self._current and not self._current.value.done():
                self._current.value.set_result(answer)

        self._pool.schedule(give)

    def close(self) -> None:
        self._pool.schedule(self.end)

    async def complete(self, call: ChatCall, is_retry: bool, gone: Awaitable[object]) -> ChatReply:
        """Return the reply to a request, or raise RefusalError. `gone` ends when its client has disconnected.

        A request gets the answer of an equal one, if that lost its client or this is marked as a retry. Otherwise the
        agent wants another sample.
        """
        leaving: asyncio.Future[Any] = asyncio.ensure_future(gone)
        if self._key not in self._agents.sessions:  # the episode has ended while the request was read
            leaving.cancel()
            raise expired()
        equal = self._answers.setdefault(seeds.derive(0, replace(call, overridden=())), [])
        unheard = [each for each in equal if not each.delivered and (is_retry or not each.listeners)]
        if not (answer := next(iter(unheard or equal[-1:] * is_retry), None)):
            equal.append(answer := _Answer())
            self._calls.put_nowait((call, answer))
        answer.listeners += 1
        try:
            await asyncio.wait([answer.value, leaving], return_when=asyncio.FIRST_COMPLETED)
            if leaving.done():
                raise RefusalError("The client has closed the connection.", status=408)
        finally:
            answer.listeners -= 1
            leaving.cancel()
        answer.delivered = True
        if isinstance(value := answer.value.result(), RefusalError):
            raise value
        return value

    async def end(self) -> None:
        self._agents.sessions.pop(self._key, None)
        self._pool.playing.discard(self)
        tasks: list[asyncio.Task[Any] | None] = [self._waiting, self._run]
        if running := [task for task in tasks if task and task.cancel()]:
            await asyncio.wait(running)
        if self._run and not self._run.cancelled():
            self._run.exception()  # or asyncio would print it
        process, self._process = self._process, None
        if process:
            await process.close(self._pool.plan.timeout)
        for answer in (each for equal in self._answers.values() for each in equal if not each.value.done()):
            answer.value.set_result(expired())

    async def _next(self) -> ChatCall | Score:
        if not self._run:
            self._pool.playing.add(self)
            self._process = await self._pool.fork()
            self._agents.sessions[self._key] = self
            self._run = asyncio.create_task(self._play(self._process))
        calling, timeout = asyncio.create_task(self._calls.get()), self._pool.plan.timeout
        try:
            async with time_limit(timeout):
                await asyncio.wait([calling, self._run], return_when=asyncio.FIRST_COMPLETED)
        except TimeoutError:
            raise fault(f"the agent made no call and gave {TIMED_OUT}={timeout:g}") from None
        finally:
            calling.cancel()
        if self._run.done():
            return self._run.result()
        call, self._current = calling.result()
        return call

    async def _play(self, process: EpisodeProcess) -> Score:
        await process.ask(Request("construct", self._task), math.inf)  # `_next` limits the time
        return await process.ask(Request("agent", Access(self._agents.base_url, self._key, MODEL)), math.inf)
