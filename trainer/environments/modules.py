"""Imports users' files, which may lie in several folders and have equal names."""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import FileFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from trainer.core.schema import suggest
from trainer.environments.specs import ORIGINAL, Target
from trainer.rewards import COMPLETE, faults
from trainer.rewards.worker import enter_stand_in, no_fork_returns


class _CopyLoader(SourceFileLoader):
    """Runs a run's copy of a file with the original's path as `__file__`, so that it finds the data files there."""

    def exec_module(self, module: ModuleType) -> None:
        module.__file__ = str(_original(Path(self.path)) or self.path)
        super().exec_module(module)


def _original(path: Path) -> Path | None:
    """Return what a path in a run's copy of a folder stands for, unless that copy has the data files too."""
    copy = next((each for each in (path, *path.parents) if os.path.exists(each / ORIGINAL)), None)  # noqa: PTH110
    if not copy or (copy / COMPLETE).exists():
        return None
    return Path(os.fsdecode((copy / ORIGINAL).read_bytes()), path.relative_to(copy))


def _finder_for_copies(folder: str) -> FileFinder:
    if not _original(Path(folder)):
        raise ImportError(folder)
    return FileFinder(folder, (_CopyLoader, [".py"]))


class Modules:
    """Imports each file once, and lets it import the files beside it by their names."""

    def __init__(self) -> None:
        self._files: dict[Path, ModuleType] = {}
        self._names: dict[Path, set[str]] = {}  # what can be imported from each folder
        self._hidden: dict[Path, dict[str, ModuleType]] = {}  # each folder's modules whose names another one now has
        self._current: Path | None = None
        self._workdir: Path | None = None  # to return to from a stand-in for the user's folders

    def load(self, target: Target) -> tuple[Any, Path]:
        """Return the function or class, and the folder to `enter` before it is called."""
        dotted = bool(target.module) and _in_package(target)
        folder = target.folder if dotted else target.file and target.file.parent
        assert folder
        folder = folder.absolute()
        try:
            self.enter(folder)
            with no_fork_returns(folder):
                module = (
                    self._file(target.file) if target.file and not dotted else importlib.import_module(target.module)
                )
        except BaseException as error:
            problem = faults.describe(error, folder, "the file")
            raise target.error(f"does not import ({problem}); fix the file") from error
        if not callable(found := getattr(module, target.name, None)):
            known = [name for name, value in vars(module).items() if callable(value)]
            remedy = suggest(target.name, known) or "name one that it defines"
            raise target.error(f"the file has no function or class `{target.name}`; {remedy}")
        return found, folder

    def enter(self, folder: Path) -> None:
        """Make `import` prefer the folder's files to those of the same names in the other folders."""
        if folder == self._current:
            return
        if folder not in self._names:
            self._names[folder] = {each.stem for each in folder.iterdir() if each.suffix in ("", ".py")}
            if original := _original(folder):
                sys.path.append(str(original))  # for the modules that parsing has not found
                sys.path_hooks[:] = dict.fromkeys([_finder_for_copies, *sys.path_hooks])
        for other in self._names.keys() - {folder}:
            for shared in self._names[folder] & self._names[other]:
                package = {name: each for name, each in sys.modules.items() if name.partition(".")[0] == shared}
                if any(_comes_from(each, other / shared) for each in package.values()):
                    self._hidden.setdefault(other, {}).update({name: sys.modules.pop(name) for name in package})
        sys.modules.update(self._hidden.pop(folder, {}))
        sys.path[:] = [str(folder), *(each for each in sys.path if each != str(folder))]
        self._current = folder
        if self._workdir:
            os.chdir(self._workdir)
        self._workdir = Path.cwd() if (folder / COMPLETE).exists() else None
        enter_stand_in(folder)

    def _file(self, file: Path) -> ModuleType:
        name, file, key = file.stem, file.absolute(), file.resolve()
        if key in self._files:
            return self._files[key]
        module = sys.modules.get(name)
        if module is None or _loaded_from(module).resolve() != key:
            if module is not None or not name.isidentifier():
                name = f"slurm_rl_file_{len(self._files)}"
            spec = importlib.util.spec_from_file_location(name, file, loader=_CopyLoader(name, str(file)))
            assert spec and spec.loader
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        self._files[key] = module
        return module


def _in_package(target: Target) -> bool:
    """Whether a module of a tool configuration is imported by its dotted name, so that relative imports work."""
    assert target.folder
    if target.file is None:
        return True
    path = target.folder.joinpath(*target.module.split("."))
    return target.file == path / "__init__.py" or ("." in target.module and target.file == path.with_suffix(".py"))


def _loaded_from(module: ModuleType) -> Path:
    return Path(getattr(getattr(module, "__spec__", None), "origin", None) or "")


def _comes_from(module: ModuleType, path: Path) -> bool:
    file = _loaded_from(module)
    return file.is_relative_to(path) or file == path.with_suffix(".py")
