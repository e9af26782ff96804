"""Finds the files that a reward depends on, by parsing its code: the modules that it imports, and the data it names."""

import ast
import contextlib
import glob
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

PATH_CALLS = {"Path", "join", "joinpath", "with_name", "open", "listdir", "scandir"}
MAX_FILES = 10_000  # for one name or pattern


def modules(file: Path) -> set[Path]:
    """Return `file` and the modules and packages beside it that it imports, directly or indirectly."""
    found, waiting = {file}, [file]
    while waiting:
        for name in _imported(waiting.pop()) - {"trainer"}:
            new = {*file.parent.glob(f"{name}.py"), *(file.parent / name).rglob("*.py")} - found
            found |= new
            waiting += new
    return found


def data(file: Path, arguments: Iterable[object], runs_dir: Path) -> list[Path]:
    """Return the files under the reward's folder that a text in its code or in its `arguments` could name.

    A text may name a file, a folder, a glob or a suffix, and an f-string counts as a glob.
    """
    code = modules(file)
    names = {(module.parent, name) for module in code for name in _names(module)}
    names |= {(file.parent, text) for text in arguments if isinstance(text, str) and _looks_like_path(text)}
    found: set[Path] = set()
    for folder, name in names:
        found.update(itertools.islice(_files(folder, name, runs_dir), MAX_FILES))
    return sorted(path for path in found - code if path.is_relative_to(file.parent) and path.suffix != ".pyc")


def _nodes(file: Path) -> Iterator[ast.AST]:
    with contextlib.suppress(SyntaxError, ValueError):  # the job reports a file that cannot be imported
        yield from ast.walk(ast.parse(file.read_bytes()))


def _imported(file: Path) -> set[str]:
    names = set()
    for node in _nodes(file):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.add(node.module)
    return {name.partition(".")[0] for name in names}


def _names(file: Path) -> Iterator[str]:
    """Yield the texts that look like paths or are used as such. A plain word elsewhere is more likely a dict's key."""
    for node in _nodes(file):
        used: list[ast.expr] = []
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
            used = [node.right]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", getattr(node.func, "id", "")) in PATH_CALLS:
            used = node.args
        yield from map(_text, used)
        if _looks_like_path(text := _text(node)):
            yield text


def _text(node: ast.AST) -> str:
    if isinstance(node, ast.JoinedStr):
        return "".join(_text(part) if isinstance(part, ast.Constant) else "*" for part in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _looks_like_path(text: str) -> bool:
    return "." in text or "/" in text


def _files(folder: Path, name: str, runs_dir: Path) -> Iterator[Path]:
    if not (name.isprintable() and any(map(str.isalnum, name))) or len(name) > 255 or ".." in name:
        return
    relative = name.removeprefix(f"{folder}/").removeprefix("*/").lstrip("/")  # as in f"{HERE}/a" and HERE + "/a"
    suffix = [f"*{relative}"] if relative.startswith(".") and relative[1:].isalnum() else []
    for pattern in (relative, *suffix):
        for match in glob.iglob(pattern, root_dir=folder):  # noqa: PTH207 - pathlib rejects some patterns
            path = folder / match
            if path.is_relative_to(runs_dir) or runs_dir.is_relative_to(path):
                continue
            below = (parent / each for parent, _, names in path.walk() for each in names)
            yield from (each for each in itertools.chain([path], below) if each.is_file() and os.access(each, os.R_OK))
