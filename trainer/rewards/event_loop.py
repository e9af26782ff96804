"""Runs many calls of an async reward at once, in a worker. Each has its own clock and its own random numbers."""

import asyncio
import contextlib
import contextvars
import mmap
import os
import random
import sys
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import psutil

from trainer.core.suspension import AwakeClock
from trainer.rewards.calls import TIMED_OUT, Outcome, Request
from trainer.rewards.faults import Cause, Fault
from trainer.rewards.processes import activity
from trainer.rewards.session import RECEIVED
from trainer.rewards.worker_process import PULSE

TICK_SECONDS = 0.05
MAX_THREADS = 4096  # for `asyncio.to_thread`, whose default of a few would limit the concurrency


@dataclass(eq=False)
class _Call:
    number: int
    began: float  # on the clock that stands while any call runs
    own_seconds: float = 0.0  # for which it has held the event loop
    generators: tuple[Any, Any] | None = None  # the states of `random` and NumPy, while other calls run
    children: set[tuple[int, int]] | None = None  # those that were computing halfway to the time limit
    task: asyncio.Task[None] | None = None


_current: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("call", default=None)


class EventLoop:
    """Answers the requests on a connection. `score` makes one call, and returns None to have it repeated."""

    def __init__(
        self, connection: Connection, pulse: int, timeout: float, score: Callable[[Request], Awaitable[Outcome | None]]
    ) -> None:
        """`pulse` is the descriptor of the file through which the rank sees what the loop is doing."""
        self._connection, self._timeout, self._score = connection, timeout, score
        self._pulse, self._beats = mmap.mmap(pulse, PULSE.size), 0
        self._calls: set[_Call] = set()
        self._clock, self._held_seconds, self._holding = AwakeClock(), 0.0, False
        self._loop = asyncio.new_event_loop()

    def run(self) -> None:
        """Serve until the rank has ended."""
        loop = self._loop
        asyncio.set_event_loop(loop)
        loop.set_default_executor(ThreadPoolExecutor(MAX_THREADS))
        loop.set_task_factory(self._task)
        loop.add_reader(self._connection.fileno(), self._receive)
        loop.call_soon(self._tick)
        while True:
            # asyncio lets these out of a task that the reward has started, but the call that awaits it gets them too.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    def _receive(self) -> None:
        if not self._connection.poll():  # after a task's SystemExit, the loop may call this twice for one request
            return
        try:
            number, request = self._connection.recv()
            self._connection.send((number, RECEIVED))
        except (EOFError, ConnectionError):
            os._exit(0)  # a call's threads must not keep the process alive
        self._calls.add(call := _Call(number, self._now()))
        (context := contextvars.copy_context()).run(_current.set, call)
        call.task = self._loop.create_task(self._answer(call, request), context=context)

    async def _answer(self, call: _Call, request: Request) -> None:
        self._reply(call, await self._score(request))

    def _reply(self, call: _Call, outcome: Outcome | None) -> None:
        if call in self._calls:
            self._calls.remove(call)
            with contextlib.suppress(ConnectionError):
                self._connection.send((call.number, outcome))

    def _task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        """Make a task, whose steps count as those of the call that has started it."""
        call = (options.get("context") or contextvars.copy_context()).get(_current)
        return asyncio.Task(
            _Stepped(coroutine, lambda: self._step_of(call)) if call else coroutine, loop=loop, **options
        )

    @contextlib.contextmanager
    def _step_of(self, call: _Call) -> Iterator[None]:
        """Run a call up to its next `await`, with its own random generators and at its own cost."""
        if self._holding:  # an eager task runs its first step within another's
            yield
            return
        if call.generators:
            _restore_generators(call.generators)
        self._beat(call.number)
        began, self._holding = self._clock.now(), True
        try:
            yield
        finally:
            seconds, self._holding = self._clock.now() - began, False
            call.own_seconds, self._held_seconds = call.own_seconds + seconds, self._held_seconds + seconds
            call.generators = _generators()
            self._beat(0)

    def _beat(self, running: int) -> None:
        self._beats += 1
        self._pulse[:] = PULSE.pack(running, self._beats)

    def _now(self) -> float:
        return self._clock.now() - self._held_seconds

    def _tick(self) -> None:
        """End the calls that are out of time. The time for which other calls have blocked the loop does not count."""
        self._beat(0)
        self._loop.call_later(TICK_SECONDS, self._tick)
        ages = {call: self._now() - call.began + call.own_seconds for call in self._calls}
        late = [call for call, age in ages.items() if age > self._timeout / (2 if call.children is None else 1)]
        if not late:
            return
        running, connected = activity(os.getpid())
        connected |= any(each.raddr for each in psutil.Process().net_connections())
        for call in late:
            if call.children is None:
                call.children = running
            elif call.task:
                # Child processes cannot be told apart by call.
                local = Cause.COMPUTING if len(ages) == 1 and running & call.children else Cause.UNKNOWN
                self._reply(call, Fault(f"{TIMED_OUT}={self._timeout:g}", Cause.SERVICE if connected else local))
                call.task.cancel()


class _Stepped(Coroutine[Any, Any, Any]):
    """A coroutine that takes each of its steps inside a context manager."""

    def __init__(self, inner: Any, around: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._inner, self._around = inner, around

    def send(self, value: Any) -> Any:
        with self._around():
            return self._inner.send(value)

    def throw(self, *error: Any) -> Any:
        with self._around():
            return self._inner.throw(*error)

    def close(self) -> None:
        self._inner.close()

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._inner.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)  # anyio and debuggers look at a task's `cr_frame`


def _generators() -> tuple[Any, Any]:
    numpy = sys.modules.get("numpy.random")
    return random.getstate(), numpy and numpy.get_state()


def _restore_generators(states: tuple[Any, Any]) -> None:
    random.setstate(states[0])
    if states[1]:
        sys.modules["numpy.random"].set_state(states[1])
