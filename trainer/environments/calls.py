"""Calls users' functions, which may be `async`, and lets the rank interrupt those that take too long."""

import asyncio
import contextlib
import functools
import inspect
import signal
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

INTERRUPT = signal.SIGALRM


class TimedOut(KeyboardInterrupt):
    """Interrupts a call. Neither `except Exception` nor an event loop holds up a `KeyboardInterrupt`."""


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Raise TimedOut when `INTERRUPT` arrives. If the body catches that, raise it at its end."""
    expired = False

    def interrupt(number: int, frame: object) -> None:
        nonlocal expired
        expired = True
        raise TimedOut

    signal.signal(INTERRUPT, interrupt)
    try:
        yield
    finally:
        signal.alarm(0)  # one that the user's code has left would interrupt a later call
        signal.signal(INTERRUPT, signal.SIG_IGN)
        if expired:
            raise TimedOut


def named(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return a function's parameters, other than `*args` and `**kwargs`."""
    parameters = inspect.signature(function).parameters
    return {name: p for name, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def required(function: Callable[..., Any]) -> list[str]:
    return [name for name, parameter in named(function).items() if parameter.default is parameter.empty]


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(function).parameters.values())


def call(function: Callable[..., Any], offered: Mapping[str, Any], *positional: Any) -> Any:
    """Call a function with those of the `offered` keyword arguments that it takes, and wait for its result."""
    names, takes_all = list(named(function)), takes_any_keyword(function)
    taken = {*names[: len(positional)], *(["self"] if inspect.ismethod(function) else [])}
    arguments = {key: value for key, value in offered.items() if key not in taken and (takes_all or key in names)}
    result = function(*positional, **arguments)
    return _wait_for(result) if inspect.isawaitable(result) else result


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """Return the one event loop of an episode's process. The template process must never call this."""
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop


def _wait_for(result: Awaitable[Any]) -> Any:
    loop = event_loop()
    task = asyncio.ensure_future(result, loop=loop)
    try:
        return loop.run_until_complete(task)
    finally:
        if task.cancel():  # it was interrupted, and must not go on during the next call
            loop.run_until_complete(asyncio.wait([task]))
        if not task.cancelled():
            task.exception()  # or asyncio would print it
