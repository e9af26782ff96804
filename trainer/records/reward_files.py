"""The files that a reward, an environment or a tool reads, and the run's stand-in for the folders that hold them.

The stand-in has the user's code, copies of its files, and links to everything else. The code runs in it once an
original has changed.
"""

import fnmatch
import glob
import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.core.pinned import Changes, Pinned

MAX_FILES = 10_000  # for one pattern


@dataclass(frozen=True)
class Names:
    """What a reward's code and arguments name, as absolute globs. One that matches a folder covers its files."""

    folders: list[str] = field(default_factory=list)  # not patterns: the folders that the stand-in has in full
    certain: list[str] = field(default_factory=list)
    guessed: list[str] = field(default_factory=list)  # from a suffix, or a path with variable parts
    absolute: list[str] = field(default_factory=list)  # those of both kinds that lead past the stand-in
    ignored: list[str] = field(default_factory=list)  # such as what the reward writes

    def matches(self, pattern: str) -> list[Path]:
        """Return the readable files that a pattern covers, up to the limit. A file's own name beats `ignored`."""
        return list(itertools.islice(self._matches(pattern), MAX_FILES))

    def _matches(self, pattern: str) -> Iterator[Path]:
        for path in map(Path, glob.iglob(pattern)):  # noqa: PTH207 - pathlib rejects some patterns
            if glob.escape(str(path)) == pattern and _is_readable(path):
                yield path
            elif not covers(self.ignored, path):
                below = (parent / name for parent, _, names in path.walk() for name in names)
                for each in itertools.chain([path], below):
                    if each.suffix != ".pyc" and _is_readable(each) and not covers(self.ignored, each):
                        yield each


def _is_readable(path: Path) -> bool:
    return os.access(path, os.R_OK) and path.is_file()


def covers(patterns: Iterable[str], path: Path) -> bool:
    """Return whether one of some absolute patterns matches `path`, or a folder above it."""
    parts = str(path).split("/")
    split = (pattern.split("/") for pattern in patterns)
    return any(len(each) <= len(parts) and all(map(fnmatch.fnmatchcase, parts, each)) for each in split)


class RewardFiles:
    """A reward's pinned files. Their record also holds the `Names` by which they were found."""

    def __init__(self, pinned: Pinned) -> None:
        self._pinned, self._names = pinned, Names(**pinned.record.get("names", {}))

    def changes(self) -> Changes:
        """Compare the originals with the record. A copied file that may have changed counts as changed."""
        pinned, names, changes = self._pinned, self._names, self._pinned.changes()
        found = (names.matches(pattern) for pattern in names.certain + names.guessed)
        now = {path for paths in found if len(paths) < MAX_FILES for path in paths}
        added = sorted(path for path in now if str(path) not in pinned.record["files"])
        copied = [path for path in changes.rewritten if pinned.is_copied(path)]
        return Changes(changes.changed + copied + added, [path for path in changes.rewritten if path not in copied])

    def hides(self, path: Path) -> bool:
        """Return whether a reward that runs in the stand-in is unaffected by what happens to this file."""
        return not covers(self._names.absolute, path) and self._pinned.copy_of(path).resolve() != path.resolve()

    def is_guess(self, path: Path) -> bool:
        return covers(self._names.guessed, path) and not covers(self._names.certain, path)

    def in_use(self) -> bool:
        """Return whether an attempt that starts now runs the reward in the stand-in."""
        return any(map(self.hides, self.changes().changed))

    def redirected(self, value: Any) -> Any:
        """Return some `reward_kwargs` with each absolute path that leads to a copied file moved into the stand-in."""
        if isinstance(value, dict):
            return {key: self.redirected(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.redirected(item) for item in value]
        if isinstance(value, str) and any(
            map((path := Path(os.path.normpath(value))).is_relative_to, self._names.folders)
        ):
            copied = filter(self._pinned.is_copied, map(Path, self._pinned.record["files"]))
            if any(file.is_relative_to(path) or covers([str(path)], file) for file in copied):
                return str(self._pinned.copy_of(path)) + "/" * value.endswith("/")
        return value
