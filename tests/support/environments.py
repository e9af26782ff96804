"""Helps to test tools and environments."""

import contextlib
import textwrap
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from trainer.config import Config
from trainer.data.rows import Row
from trainer.environments.pool import EnvironmentPool
from trainer.environments.protocol import Environment, EnvironmentFaultError, ToolCall
from trainer.rewards.faults import Fault

WAIT_SECONDS = 120


def write(file: Path, text: str) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(textwrap.dedent(text))
    return file


def settings(**values: Any) -> Config:
    return Config.model_validate({"name": "run", "model": {"path": "model"}, "data": {"train": "rows.jsonl"}} | values)


def row(prompt: str = "Play.", extra_info: dict[str, Any] | None = None, **columns: Any) -> Row:
    return Row([{"role": "user", "content": prompt}], "7", "source", extra_info or {}, columns=columns or None)


def use(environment: Environment, name: str, /, **arguments: Any) -> str:
    """Call one tool, and return its result."""
    (message,) = environment.step("", [ToolCall(name, arguments)]).result(WAIT_SECONDS).observation
    assert (message["role"], message["name"]) == ("tool", name)
    return message["content"]


@contextlib.contextmanager
def running(**values: Any) -> Iterator[EnvironmentPool]:
    with contextlib.closing(EnvironmentPool(settings(**values))) as pool:
        pool.wait_until_ready()
        yield pool


def begin(pool: EnvironmentPool, seed: int = 0, **columns: Any) -> Environment:
    """Open an episode and reset it."""
    environment = pool.open(row(**columns), seed)
    environment.reset().result(WAIT_SECONDS)
    return environment


def fault_of(future: Future[Any]) -> Fault:
    error = future.exception(WAIT_SECONDS)
    assert isinstance(error, EnvironmentFaultError), error or future.result()
    return error.fault
