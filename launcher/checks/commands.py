"""Checks that the command of an agent or of a service can start: its program, its scripts and their imports."""

import ast
import difflib
import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from launcher import console
from launcher.checks import reward_imports
from launcher.checks.placement import shares_this_environment
from launcher.config.settings import Training
from trainer.config.commands import PYTHONS, SCRIPTS, scripts
from trainer.core.errors import UserError

INTERPRETERS = re.compile(r"python[\d.]*|(ba)?sh")


@dataclass(frozen=True)
class Command:
    """A command, and the surroundings in which it will start."""

    setting: str  # the start of every message about it
    words: Sequence[str]
    folder: Path
    owner: str = "agent"
    python_key: str = "cluster.python"  # the setting that gives it another Python
    python: str | None = None  # if it is not the ranks'
    env: Mapping[str, str] = field(default_factory=dict)
    in_image: bool = False  # it runs in its own container image, so absolute paths are not checked here

    def located(self, word: str) -> Path:
        return Path(os.path.normpath(self.folder / word))


def check_scripts(settings: Training, command: Command, pinned: Iterable[str]) -> None:
    """Check what the program is to run, and that the `pinned` words name files."""
    program, *arguments = command.words
    first, second, *_ = [*(word for word in arguments if word != "-u"), "", ""]
    interpreted = INTERPRETERS.fullmatch(Path(program).name) and not first.startswith("-")
    script = first if interpreted or first in scripts(command.words) else ""
    for word in filter(None, [script, *pinned, *[program] * (program.endswith(SCRIPTS) and "/" in program)]):
        path = command.located(word)
        if not (os.path.exists(path) or (command.in_image and word.startswith("/"))):  # noqa: PTH110 - never raises
            raise UserError(f"{command.setting}: there is no file {path}; {_remedy_for_missing(path)}")
    if program not in PYTHONS or command.python or command.in_image:
        return
    if script.endswith(".py"):
        _check_python_file(settings, command, command.located(script))
    elif first == "-m":
        _check_module(settings, command, second.partition(".")[0])


def _remedy_for_missing(path: Path) -> str:
    names = [each.name for each in path.parent.glob("*")] if os.path.isdir(path.parent) else []  # noqa: PTH112
    near = difflib.get_close_matches(path.name, names, 1, 0.8)
    return f"did you mean {near[0]}?" if near else "check the path"


def _check_python_file(settings: Training, command: Command, file: Path) -> None:
    try:
        ast.parse(file.read_bytes())
    except (SyntaxError, ValueError, OSError) as error:
        raise UserError(f"{command.setting}: {file} is not valid Python ({error}); fix it") from None
    if "PYTHONPATH" in command.env:
        return
    try:
        reward_imports.check(settings, file, command.setting, owner=command.owner)
    except UserError as error:
        raise UserError(str(error).replace("set cluster.python", f"set {command.python_key}")) from None


def _check_module(settings: Training, command: Command, name: str) -> None:
    if "PYTHONPATH" in {*command.env, *settings.cluster.env} or not reward_imports.nodes_use_this_python(settings):
        return
    if not (name.isidentifier() and (PathFinder.find_spec(name, [str(command.folder)]) or find_spec(name))):
        raise UserError(
            f"{command.setting}: there is no module `{name}` in {command.folder}, and {sys.executable} lacks it; check "
            f"the name, install it there, or set {command.python_key}"
        )


def check_program(settings: Training, command: Command) -> None:
    """Check that the program is on the PATH that it will have, which begins with the folder of its Python."""
    cluster, program = settings.cluster, command.words[0]
    python = command.python or cluster.python or sys.executable
    inherited = command.env.get("PATH") or cluster.env.get("PATH") or os.environ.get("PATH", os.defpath)
    path = os.pathsep.join([python.rpartition("/")[0], inherited])
    if command.python and not shutil.which(python, path=path):
        remedy = f"did you mean {python}/bin/python?" if os.path.isdir(f"{python}/bin") else "check the path"  # noqa: PTH112
        missing(settings, f"{command.python_key}={python}: is not a program that can be run", remedy)
    if program in PYTHONS:
        return
    file = command.located(program)
    if not (found := shutil.which(file if "/" in program else program, path=path)):
        remedy = f"install it beside {python}, set {command.python_key}, or give its path"
        if os.path.isfile(file) and file.suffix == ".py":  # noqa: PTH113
            remedy = f"write [python, {program}]"
        elif os.path.isfile(file):  # noqa: PTH113
            remedy = "make it executable" + f", and write ./{program}" * ("/" not in program)
        elif len(program.split()) > 1:
            remedy = "give each word of the command as an item of its own"
        missing(settings, f"{command.setting}: `{program}` is not a program that can be run", remedy)
    elif "/" in python and "/" not in program and _is_only_the_ranks(settings, Path(found), Path(python)):
        raise UserError(
            f"{command.setting}: there is no `{program}` beside {python}, so the ranks' own would run, in their "
            "Python; install it there"
        )


def _is_only_the_ranks(settings: Training, program: Path, python: Path) -> bool:
    """Return whether a program is in the ranks' virtual environment, although `python` is in another."""
    ranks = Path(settings.cluster.python or sys.executable).parent
    return program.parent == ranks != python.parent and (ranks.parent / "pyvenv.cfg").exists() and python.exists()


def missing(settings: Training, problem: str, remedy: str) -> None:
    """Refuse a program that this machine lacks, unless the nodes may have other programs."""
    if shares_this_environment(settings) and reward_imports.nodes_use_this_python(settings):
        raise UserError(f"{problem}; {remedy}")
    console.notice(f"{problem} on this machine; unless the nodes have it, {remedy}")
