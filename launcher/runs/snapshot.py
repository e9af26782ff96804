"""Copies the code that a run depends on into its directory, so that later edits do not affect the run."""

import ast
import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import trainer
from trainer import rewards


def take(target: Path, reward: str) -> None:
    """Copy the trainer package and the reward's files into `target`."""
    shutil.rmtree(target, ignore_errors=True)
    package = Path(trainer.__file__).parent
    for folder, _, names in os.walk(package):
        if wanted := [name for name in names if name.endswith((".py", ".json"))]:
            (copy := target / os.path.relpath(folder, package.parent)).mkdir(parents=True, exist_ok=True)
            for name in wanted:
                (copy / name).write_bytes(Path(folder, name).read_bytes())
    for source, copy in _reward_files(target, reward):
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)


def reward_changed(target: Path, reward: str) -> bool:
    """Return whether the reward's files differ from their copies in `target`."""
    pairs = _reward_files(target, reward)
    return any(not copy.exists() or source.read_bytes() != copy.read_bytes() for source, copy in pairs)


def _reward_files(target: Path, reward: str) -> Iterator[tuple[Path, Path]]:
    if (location := rewards.locate(reward)) and location[0].is_file():
        for path in _with_local_imports(location[0]):
            yield path, target / "reward" / path.relative_to(location[0].parent)


def _with_local_imports(file: Path) -> set[Path]:
    """Return `file` and the modules and packages beside it that it imports, directly or indirectly."""
    found, waiting = {file}, [file]
    while waiting:
        for name in _imported(waiting.pop()) - {"trainer"}:
            new = {*file.parent.glob(f"{name}.py"), *(file.parent / name).rglob("*.py")} - found
            found |= new
            waiting += new
    return found


def _imported(file: Path) -> set[str]:
    names = set()
    with contextlib.suppress(SyntaxError, ValueError):  # the job reports a file that cannot be imported
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.add(node.module)
    return {name.partition(".")[0] for name in names}
