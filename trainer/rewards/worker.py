"""A reward worker: `python -m trainer.rewards.worker SOCKET SPEC [SNAPSHOT]`."""

import asyncio
import inspect
import math
import random
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from trainer import rewards
from trainer.control.signals import die_with_parent
from trainer.errors import UserError


def score(reward: rewards.Reward, arguments: dict[str, Any], seed: int) -> float:
    # A reward that draws random numbers must draw the same ones after a resume.
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
    result = reward(**arguments)
    if inspect.iscoroutine(result):
        result = asyncio.run(result)
    value = result.get("score") if isinstance(result, dict) else result
    if value is None or isinstance(value, str) or not math.isfinite(float(value)):
        raise ValueError(f"returned {result!r:.80}, not a finite number or a dict with `score`")
    return float(value)


def serve(connection: Connection, spec: str, snapshot: Path | None) -> None:
    """Send None once ready, then answer each request with a score. Any text sent is an error."""
    try:
        reward = rewards.load(spec, snapshot)
    except UserError as error:
        traceback.print_exception(error.__cause__ or error)
        connection.send(str(error))
        return
    connection.send(None)
    seen: set[type] = set()
    while True:
        arguments, seed = connection.recv()
        try:
            connection.send(score(reward, arguments, seed))
        except Exception as error:
            if type(error) not in seen:
                seen.add(type(error))
                traceback.print_exc()
            connection.send(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    die_with_parent()
    try:
        serve(Connection(int(sys.argv[1])), sys.argv[2], Path(sys.argv[3]) if sys.argv[3:] else None)
    except (EOFError, ConnectionError):
        sys.exit()
