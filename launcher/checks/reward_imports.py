"""Finds the packages that a reward, an environment or a tool imports and the nodes lack, without running it."""

import ast
import os
import platform
import re
import subprocess
import sys
from collections.abc import Collection, Iterator
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from launcher import console
from launcher.checks.placement import shares_this_environment
from launcher.config.settings import Training
from trainer.core.errors import UserError

# A file that does any of this may find packages that this check does not.
EXTENDS_PATH = re.compile(rb"sys\.(path|modules|meta_path)|addsitedir|\bpip\b")
PRINT_MISSING = "import importlib.util, sys; print(*(n for n in sys.argv[1:] if not importlib.util.find_spec(n)))"


class Import(NamedTuple):
    module: str
    place: str  # FILE:LINE
    certain: bool  # it runs whenever the file is loaded, which an import inside a function need not


def check(
    settings: Training,
    file: Path,
    setting: str,
    folder: Path | None = None,
    provided: Collection[str] = (),
    owner: str = "",
) -> None:
    """Refuse a file that cannot be imported on the nodes, if they use this Python.

    It is imported from `folder`, or else from its own. The job supplies the packages in `provided`. `owner` is
    what a message calls the code, if that is not the setting's key.
    """
    if not nodes_use_this_python(settings):
        return
    imports, sources = _imports_of(file, folder or file.parent)
    if not (packages := {each.module for each in imports} - sys.stdlib_module_names - {"trainer", *provided}):
        return
    variables = {name: value for name, value in (os.environ | settings.cluster.env).items() if value is not None}
    command = [sys.executable, "-P", "-c", PRINT_MISSING, *packages]
    missing = subprocess.run(command, env=variables, capture_output=True, text=True).stdout.split()
    owner = "the " + (owner or setting.partition("=")[0].removeprefix("algorithm.").replace("tools", "tool"))
    for each in sorted(imports, key=lambda each: not each.certain):
        if each.module in missing:
            missing.remove(each.module)
            problem = f"{setting}: {each.place} imports `{each.module}`, which {sys.executable} lacks"
            if each.certain and not any(map(EXTENDS_PATH.search, sources)):
                raise UserError(f"{problem}; install it there, copy it beside {owner}, or set cluster.python")
            console.notice(settings.origin.explain(f"{problem}; if {owner} needs it, install it before the job starts"))


def nodes_use_this_python(settings: Training) -> bool:
    cluster = settings.cluster
    foreign = cluster.arch not in (None, platform.machine())
    return (
        shares_this_environment(settings)
        and cluster.python in (None, sys.executable)
        and not (foreign and (cluster.device == "cuda" or Path(f"{sys.prefix}-{cluster.arch}").is_dir()))
        and find_spec("vllm") is not None  # otherwise this is only the launcher's environment
    )


def _imports_of(file: Path, folder: Path) -> tuple[list[Import], list[bytes]]:
    """Return what `file` and its local modules import from elsewhere, and the code of all these files."""
    imports, sources = [], []
    reached = [(file, True)]
    for path, certain in reached:
        try:
            sources.append(path.read_bytes())
            tree = ast.parse(sources[-1])
        except (OSError, SyntaxError, ValueError):  # the job reports a file that cannot be imported
            continue
        for node, at_top in _unguarded(tree.body, True):
            base, names = folder, [alias.name for alias in node.names]
            if isinstance(node, ast.ImportFrom):
                base = Path(os.path.normpath(path.joinpath(*[".."] * node.level))) if node.level else folder
                names = [f"{node.module}.{name}" if node.module else name for name in names]
            for parts in (name.split(".") for name in names):
                stems = [base.joinpath(*parts[: count + 1]) for count in range(len(parts))]
                local = [each for stem in stems for each in (stem.with_suffix(".py"), stem / "__init__.py")]
                reached += {(each, certain and at_top) for each in local if each.is_file()} - set(reached)
                if not getattr(node, "level", 0) and not PathFinder.find_spec(parts[0], [str(folder)]):
                    imports.append(Import(parts[0], f"{path.name}:{node.lineno}", certain and at_top))
    return imports, sources


def _unguarded(body: list[ast.stmt], at_top: bool) -> Iterator[tuple[ast.Import | ast.ImportFrom, bool]]:
    """Yield the imports that are under no `try`, `if` or `with`, and whether each is outside all functions."""
    for node in body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield node, at_top
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from _unguarded(node.body, at_top and isinstance(node, ast.ClassDef))
