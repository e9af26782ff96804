"""Imports users' files, which may lie in several folders and have equal names."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from trainer.core.schema import suggest
from trainer.environments.specs import Target
from trainer.rewards import faults
from trainer.rewards.worker import no_fork_returns


class Modules:
    """Imports each file once, and lets it import the files beside it by their names."""

    def __init__(self) -> None:
        self._files: dict[Path, ModuleType] = {}
        self._names: dict[Path, set[str]] = {}  # what can be imported from each folder
        self._hidden: dict[Path, dict[str, ModuleType]] = {}  # each folder's modules whose names another one now has
        self._current: Path | None = None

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
        for other in self._names.keys() - {folder}:
            for shared in self._names[folder] & self._names[other]:
                package = {name: each for name, each in sys.modules.items() if name.partition(".")[0] == shared}
                if any(_comes_from(each, other / shared) for each in package.values()):
                    self._hidden.setdefault(other, {}).update({name: sys.modules.pop(name) for name in package})
        sys.modules.update(self._hidden.pop(folder, {}))
        sys.path[:] = [str(folder), *(each for each in sys.path if each != str(folder))]
        self._current = folder

    def _file(self, file: Path) -> ModuleType:
        name, file, key = file.stem, file.absolute(), file.resolve()
        if key in self._files:
            return self._files[key]
        module = sys.modules.get(name)
        if module is None or Path(getattr(module, "__file__", None) or "").resolve() != key:
            if module is not None or not name.isidentifier():
                name = f"slurm_rl_file_{len(self._files)}"
            spec = importlib.util.spec_from_file_location(name, file)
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


def _comes_from(module: ModuleType, path: Path) -> bool:
    file = Path(getattr(module, "__file__", None) or "")
    return file.is_relative_to(path) or file == path.with_suffix(".py")
