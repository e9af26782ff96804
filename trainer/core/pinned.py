"""Pins files that a run reads: records their fingerprints, and keeps copies of them unless they are too large."""

import hashlib
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from trainer.core import files
from trainer.core.errors import StorageError

FORMAT = 1
BLOCK_BYTES = 4096
THREADS = 16  # on a network file system, each small read waits for a server


@dataclass(frozen=True)
class Sampling:
    """A file of up to `whole_bytes` is hashed in full. Of a larger one, this many evenly spaced `blocks` are."""

    whole_bytes: int = 64 << 20
    blocks: int = 128

    def digest(self, path: Path, size: int) -> str:
        with path.open("rb", buffering=0) as stream:
            if size <= self.whole_bytes:
                return hashlib.file_digest(stream, "sha256").hexdigest()
            starts = [(size - BLOCK_BYTES) * number // (self.blocks - 1) for number in range(self.blocks)]
            return hashlib.sha256(b"".join(os.pread(stream.fileno(), BLOCK_BYTES, at) for at in starts)).hexdigest()


@dataclass(frozen=True)
class Changes:
    """How some files differ from their fingerprints."""

    changed: list[Path]  # edited, removed or added
    rewritten: list[Path]  # they have a new modification time, and the blocks that were sampled are the same


@dataclass(frozen=True)
class Pinned:
    """A set of files as they once were. `folder` holds `record.json`, and the copies under `files/`."""

    folder: Path
    record: dict[str, Any]

    @classmethod
    def take(
        cls,
        folder: Path,
        root: Path,
        paths: Iterable[Path],
        *,
        copy_bytes: int = 0,
        copy_only: Sequence[Path] | None = None,
        patterns: Sequence[str] = (),
        sampling: Sampling = Sampling(),
        notes: Mapping[str, Any] = {},
    ) -> Self:
        """Pin `paths` and the files in `root` that match `patterns`, replacing what `folder` held.

        Files are copied up to `copy_bytes` in all, and must lie under `root`: those of `copy_only` in their order, or
        else the smallest. A file that matches the patterns only later counts as a change. `notes` join the record.
        """
        draft = folder.with_name(f".{folder.name}.draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        every = list(dict.fromkeys([*paths, *_matching(root, patterns)]))
        with ThreadPoolExecutor(THREADS) as pool:
            entries = dict(zip(map(str, every), pool.map(lambda path: _entry(path, sampling), every), strict=True))
        left = copy_bytes
        order = sorted(entries, key=lambda name: entries[name]["size"]) if copy_only is None else map(str, copy_only)
        (draft / "files").mkdir(0o700)  # a file may hold a secret that only the original's folder protects
        for name in order if copy_bytes else ():
            if entries[name]["size"] <= left:
                left -= entries[name]["size"]
                entries[name]["copied"] = True
                (copy := draft / "files" / Path(name).relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(name, copy)
        record = {"version": FORMAT, "root": str(root), "patterns": list(patterns), "files": entries}
        record |= {"whole_bytes": sampling.whole_bytes, "blocks": sampling.blocks, **notes}
        files.write_json(draft / "record.json", record)
        shutil.rmtree(folder, ignore_errors=True)
        return cls(draft.rename(folder), record)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Return what `folder` pins, or None if there is no such folder."""
        if not folder.is_dir():
            return None
        try:
            pinned = cls(folder, files.read_json(folder / "record.json"))
            if pinned.record["version"] != FORMAT:
                raise StorageError(f"{folder}: is from a later slurm-rl; upgrade to read it")
            if all(path.is_file() for original, path in pinned.locations.items() if path != original):
                return pinned
        except (ValueError, KeyError, TypeError, AttributeError):
            pass
        raise StorageError(f"{folder}: is damaged; restore it, or delete it so that the run reads the original files")

    @property
    def root(self) -> Path:
        return Path(self.record["root"])

    @property
    def copies(self) -> Path:
        """The folder that stands for the root of the original files."""
        return self.folder / "files"

    @property
    def locations(self) -> dict[Path, Path]:
        """For each file in its original order, where to read it: at its copy if it has one."""
        return {
            Path(name): self.copy_of(Path(name)) if "copied" in entry else Path(name)
            for name, entry in self.record["files"].items()
        }

    def copy_of(self, path: Path) -> Path:
        """Return the place among the copies that stands for a path under the root."""
        return self.copies / path.relative_to(self.root)

    def is_copied(self, path: Path) -> bool:
        return "copied" in self.record["files"].get(str(path), {})

    def changes(self) -> Changes:
        """Compare the original files with their fingerprints. Only those with new times or sizes are read."""
        paths = list(map(Path, self.record["files"]))
        with ThreadPoolExecutor(THREADS) as pool:
            states = dict(zip(paths, pool.map(self._compare, paths), strict=True))
        added = [path for path in _matching(self.root, self.record["patterns"]) if path not in states]
        changed, rewritten = ([path for path in paths if states[path] == state] for state in ("changed", "rewritten"))
        return Changes(changed + added, rewritten)

    def _compare(self, path: Path) -> str:
        before, sampling = self.record["files"][str(path)], Sampling(self.record["whole_bytes"], self.record["blocks"])
        try:
            now = _stamp(path)
            if now.items() <= before.items():
                return "same"
            if now["size"] != before["size"] or sampling.digest(path, now["size"]) != before["sha256"]:
                return "changed"
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return "changed"
        return "rewritten" if now["size"] > sampling.whole_bytes and now["mtime"] != before["mtime"] else "same"


def _stamp(path: Path) -> dict[str, Any]:
    status = path.stat()
    return {"size": status.st_size, "mtime": status.st_mtime_ns, "ctime": status.st_ctime_ns}


def _entry(path: Path, sampling: Sampling) -> dict[str, Any]:
    stamp = _stamp(path)
    return stamp | {"sha256": sampling.digest(path, stamp["size"])}


def _matching(root: Path, patterns: Sequence[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in root.glob(pattern) if path.is_file()})
