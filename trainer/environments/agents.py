"""Runs the user's agent, a function or a command, in an episode's own process."""

import contextlib
import filecmp
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer import rewards
from trainer.config.commands import PYTHONS
from trainer.core.proxies import exempt_loopback
from trainer.environments import calls, results
from trainer.environments.modules import Modules
from trainer.environments.requests import Access, Task
from trainer.environments.specs import Command, Target
from trainer.rewards import Score

REWARD_FILE = "RL_REWARD_FILE"
MAX_REWARD_BYTES = 1 << 20
LAST_ERROR_CHARACTERS = 600


def load(agent: Target | Command, modules: Modules, rewarded: bool) -> "AgentFunction | AgentCommand":
    """`rewarded` is whether the run has its rewards from elsewhere, or needs none."""
    exempt_loopback()
    if isinstance(agent, Command):
        return AgentCommand(agent, rewarded)
    function, folder = modules.load(agent)
    if isinstance(function, type):
        raise agent.error("is a class; name a function, or give it as `environment`")
    _prepare_openai()
    return AgentFunction(function, folder, rewarded)


def _prepare_openai() -> None:
    """Do once what OpenAI's package leaves to its first use, which would be most of each episode's CPU time."""
    if openai := sys.modules.get("openai"):
        with contextlib.suppress(Exception), openai.OpenAI(api_key="none") as client:  # another version may differ
            client.chat.completions  # noqa: B018 - this imports the resource, and sends nothing
            empty = openai.types.chat.ChatCompletion.construct(choices=[{"message": {}}], usage={})
            empty.choices[0].message.model_dump()


def origin_of(error: BaseException) -> str:
    """Return a remark on the error behind this one. Task groups and libraries that retry wrap the client's errors."""
    chain = [error]
    for each in chain:
        inner = each.exceptions[0] if isinstance(each, BaseExceptionGroup) else each.__cause__
        chain += [inner] if inner is not None and inner not in chain else []
    return f" (from {type(chain[-1]).__name__}: {chain[-1]!s:.120})" if chain[1:] else ""


def _row(task: Task) -> dict[str, Any]:
    return {"seed": task.seed} | task.columns | {"messages": task.messages}


def _score(result: Any, rewarded: bool) -> Score:
    try:
        return Score(0.0) if result is None and rewarded else rewards.as_score(result)
    except ValueError as error:
        raise results.ShapeError(str(error)) from None


class AgentFunction:
    """A function that gets the endpoint and the row as arguments, and returns the reward."""

    def __init__(self, function: Callable[..., Any], folder: Path, rewarded: bool) -> None:
        self._function, self._rewarded = function, rewarded
        self.folder: Path | None = folder
        self.replay = bool(getattr(function, "replay", True))

    def run(self, access: Access, task: Task) -> Score:
        offered = _row(task) | access._asdict()
        for name in calls.required(self._function):
            if name not in offered:
                raise results.ShapeError(f"needs `{name}`, but the row has only {', '.join(task.columns)}")
        return _score(calls.call(self._function, offered), self._rewarded)


class CommandError(Exception):
    """An agent's command has failed."""


class AgentCommand:
    """A program that gets the endpoint in variables and the row on its input, and writes the reward to a file."""

    folder, replay = None, True

    def __init__(self, command: Command, rewarded: bool) -> None:
        self._command, self._rewarded = command, rewarded

    def run(self, access: Access, task: Task) -> Score:
        scripts = {str(script): str(_current(script, copy)) for script, copy in self._command.scripts.items()}
        program, *arguments = (scripts.get(word, word) for word in self._command.words)
        folder = next((script.parent for script in self._command.scripts if script.parent.is_dir()), None)
        with tempfile.TemporaryDirectory(prefix="agent-") as scratch, tempfile.TemporaryFile() as errors:
            reward = Path(scratch, "reward")
            variables = {f"OPENAI_{name.upper()}": value for name, value in access._asdict().items()}
            variables["OPENAI_API_BASE"] = access.base_url  # the older name, which some libraries prefer
            done = subprocess.run(
                [sys.executable if program in PYTHONS else program, *arguments],
                input=json.dumps(_row(task), default=str).encode() + b"\n",
                stderr=errors,
                cwd=folder,
                env=os.environ | variables | {REWARD_FILE: str(reward)},
            )
            errors.seek(max(errors.seek(0, os.SEEK_END) - MAX_REWARD_BYTES, 0))
            print(said := errors.read().decode(errors="replace"), end="", file=sys.stderr, flush=True)
            if done.returncode:
                last = " ".join(said[-LAST_ERROR_CHARACTERS:].split())
                raise CommandError(f"the command exited with {done.returncode}: {last}".removesuffix(": "))
            return self._read(reward)

    def _read(self, file: Path) -> Score:
        if not file.exists():
            if self._rewarded:
                return Score(0.0)
            raise results.ShapeError(f"wrote no reward to ${REWARD_FILE}, and the run has no `reward` to give one")
        with file.open("rb") as stream:
            content = stream.read(MAX_REWARD_BYTES)
        try:
            return _score(json.loads(content), self._rewarded)
        except ValueError:
            raise results.ShapeError(f"wrote {content!r:.80} to ${REWARD_FILE}, which is not a number") from None


def _current(script: Path, copy: Path) -> Path:
    """Return the script itself, which finds its data files, unless its code is no longer that of the run's copy."""
    if copy == script:
        return script
    names = [str(file.relative_to(copy.parent)) for file in (copy, *copy.parent.rglob("*.py"))]
    _, changed, missing = filecmp.cmpfiles(script.parent, copy.parent, names, shallow=False)
    return copy if changed or missing else script
