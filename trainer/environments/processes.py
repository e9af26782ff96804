"""The rank's side of the template process and of the episodes' processes. All of it runs on one event loop."""

import asyncio
import contextlib
import itertools
import os
import pickle
import socket
import struct
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from trainer.core import secrets
from trainer.core.suspension import slices
from trainer.environments.calls import INTERRUPT
from trainer.environments.protocol import Description, EnvironmentFaultError
from trainer.environments.requests import FORK, KILL, ORDER, Plan, Request
from trainer.rewards.faults import Cause, Fault
from trainer.rewards.processes import CLEAN_UP_SECONDS, KeptProcess, Output, ending, import_seconds

TEMPLATE = "from trainer.environments.template import main; main()"
LENGTH = struct.Struct("!i")
GRACE_SECONDS = 3  # for an interrupted call to return, before its process is killed
MAX_FORKING = 32  # the kernel counts the sockets that are on their way against the user's limit on open files


def fault(message: str, cause: Cause = Cause.UNKNOWN) -> EnvironmentFaultError:
    return EnvironmentFaultError(Fault(secrets.mask(message), cause))


@contextlib.contextmanager
def _after(seconds: float, action: Callable[[], object]) -> Iterator[None]:
    """Call `action` if the block takes longer than `seconds`, apart from any time for which the job is suspended."""
    loop, waits = asyncio.get_running_loop(), slices(seconds)
    timer: asyncio.Handle

    def tick() -> None:
        nonlocal timer
        timer = loop.call_later(wait, tick) if (wait := next(waits, 0)) else loop.call_soon(action)

    timer = loop.call_soon(tick)
    try:
        yield
    finally:
        timer.cancel()


@contextlib.asynccontextmanager
async def time_limit(seconds: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, but the time is counted as by `_after`."""
    async with asyncio.timeout(None) as limit:
        with _after(seconds, lambda: limit.reschedule(0)):
            yield


class Channel:
    """A socket whose other end is a `multiprocessing` connection."""

    def __init__(self, own: socket.socket) -> None:
        self.socket = own
        own.setblocking(False)

    async def send(self, value: Any) -> None:
        data = pickle.dumps(value)
        await asyncio.get_running_loop().sock_sendall(self.socket, LENGTH.pack(len(data)) + data)

    async def receive(self) -> Any:
        (length,) = LENGTH.unpack(await self._read(LENGTH.size))
        return pickle.loads(await self._read(length))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # a fork of the rank may hold the socket too
        self.socket.close()

    async def _read(self, length: int) -> bytearray:
        data = bytearray()
        while len(data) < length:
            if not (more := await asyncio.get_running_loop().sock_recv(self.socket, length - len(data))):
                raise ConnectionResetError
            data += more
        return data


def _channel() -> tuple[Channel, socket.socket]:
    own, theirs = socket.socketpair()
    theirs.setblocking(True)
    return Channel(own), theirs


class TemplateProcess:
    """One life of the template process. When it ends, so do all episodes that were forked from it."""

    def __init__(self, plan: Plan, output: Output) -> None:
        self._plan, self._forking, self._numbers = plan, asyncio.Semaphore(MAX_FORKING), itertools.count()
        self._endings: dict[int, asyncio.Future[str]] = {}
        self._channel, theirs = _channel()
        with theirs:
            # The order of a set of strings must be the same after a resume.
            arguments, variables = [str(theirs.fileno())], {"PYTHONHASHSEED": "0"}
            self._process = KeptProcess(TEMPLATE, arguments, [theirs.fileno()], output, variables)
        self.alive = True
        self.loaded: asyncio.Future[Description | Fault] = asyncio.Future()
        self._life = asyncio.create_task(self._live())

    async def fork(self) -> "EpisodeProcess":
        """Return a new process for an episode. Raises ConnectionError if the template process has died."""
        if isinstance(loaded := await asyncio.shield(self.loaded), Fault):
            raise fault(loaded, loaded.cause)
        async with self._forking:
            number, (channel, theirs) = next(self._numbers), _channel()
            process = EpisodeProcess(self, number, channel)
            try:
                with theirs:
                    await self.order(FORK, number, theirs.fileno())
                self._endings[number] = process.ended
                process.pid = await channel.receive()
            except BaseException as error:
                channel.close()  # which ends the process, since it has run none of the user's code
                if isinstance(error, ConnectionError) and number in self._endings:
                    await asyncio.wait([process.ended], timeout=CLEAN_UP_SECONDS)
                if isinstance(error, ConnectionError) and self.alive and process.ended.done():
                    raise fault(f"the environment's process {process.ended.result()} as it started") from None
                raise
        return process

    async def order(self, order: bytes, number: int, *descriptors: int) -> None:
        while self.alive:
            try:
                socket.send_fds(self._channel.socket, [ORDER.pack(order, number)], descriptors)
                return
            except BlockingIOError:
                await asyncio.sleep(0.01)
            except ConnectionError:
                self.alive = False
        raise ConnectionResetError

    async def close(self) -> None:
        """Kill the template process, with everything below it."""
        with contextlib.suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RDWR)
        await self._life

    async def _live(self) -> None:
        plan, limit = self._plan, import_seconds(self._plan.timeout)
        settings = ", ".join(target.setting for target in [plan.environment, *plan.tools, plan.agent] if target)
        outcome: Description | Fault | None = None
        try:
            async with time_limit(limit):
                await self._channel.send(plan)
                outcome = await self._channel.receive()
            if isinstance(outcome, Description):
                self.loaded.set_result(outcome)
                while True:
                    number, code = await self._channel.receive()
                    how = ending(code) if isinstance(code, int) else f"could not be forked ({code.strerror})"
                    self._endings.pop(number).set_result(how)
        except TimeoutError:
            remedy = "fix the file, or raise scoring.timeout_seconds"
            outcome = Fault(f"{settings}: did not import within {limit:g} s; {remedy}")
        except ConnectionError:
            pass
        self.alive = False
        how = ending(await asyncio.to_thread(self._process.kill))
        self._channel.close()
        for ended in self._endings.values():
            ended.set_result(f"ended because the process that it was forked from {how}")
        self._endings.clear()
        if not self.loaded.done():
            self.loaded.set_result(outcome or Fault(f"{settings}: its process {how} while importing it; fix the file"))


class EpisodeProcess:
    """The process of one episode, with its keeper."""

    def __init__(self, template: TemplateProcess, number: int, channel: Channel) -> None:
        self._template, self._number, self._channel, self._busy = template, number, channel, False
        self.pid = 0
        self.ended: asyncio.Future[str] = asyncio.Future()  # how it has ended, once nothing is left of it

    async def ask(self, request: Request, timeout: float) -> Any:
        """Return the answer. Raises TimeoutError, after killing the process, if it cannot interrupt a late call."""
        self._busy = True
        try:
            async with time_limit(timeout + GRACE_SECONDS):
                await self._channel.send(request)
                with _after(timeout, self._interrupt):
                    answer = await self._channel.receive()
        except TimeoutError:
            await self._end(0)
            raise
        except ConnectionError:
            raise fault(f"the process of {request.who} {await self._end(GRACE_SECONDS)}") from None
        self._busy = False
        if isinstance(answer, Fault):
            raise fault(answer, answer.cause)
        return answer

    async def close(self, timeout: float) -> None:
        """Interrupt the current call, let the environment's `close` run, and kill what is left."""
        if self._busy:
            self._interrupt()
        with _after(timeout, self._interrupt):
            await self._end(GRACE_SECONDS + (0 if self._busy else timeout))

    def _interrupt(self) -> None:
        if not self.ended.done():
            with contextlib.suppress(OSError):
                os.kill(self.pid, INTERRUPT)

    async def _end(self, patience: float) -> str:
        self._channel.close()
        with contextlib.suppress(TimeoutError):
            async with time_limit(patience):
                await asyncio.wait([self.ended])
        if not self.ended.done():
            with contextlib.suppress(ConnectionError):
                await self._template.order(KILL, self._number)
            await asyncio.wait([self.ended], timeout=CLEAN_UP_SECONDS)
        return self.ended.result() if self.ended.done() else "does not answer, and cannot be killed"
