"""The row cache: a file that is written once and read by index, so that no rank holds or parses all the rows.

The file contains, in order: the rows in marshal format, the offset of each, a JSON summary, and the summary's length.
Each row and the summary begin with a checksum, which is tested whenever they are read.
"""

import contextlib
import fcntl
import itertools
import json
import marshal
import os
import struct
import sys
import tempfile
import zlib
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from trainer.core.errors import StorageError, UserError

Summary = dict[str, Any]
MAX_SUMMARY_BYTES = 1 << 28
# On NFS, a file that another node has replaced gives an OSError.
DAMAGE = (OSError, ValueError, struct.error)


class Writer:
    """Appends rows to a cache file. `finish` adds the offsets and the summary."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._offsets = stream, array("Q", [0])

    def add(self, row: tuple[Any, ...]) -> None:
        self._offsets.append(self._offsets[-1] + self._stream.write(_checksummed(dumps(row))))

    def finish(self, summary: Summary) -> None:
        longest = max((end - start for start, end in itertools.pairwise(self._offsets)), default=0)
        sizes = {"rows": len(self._offsets) - 1, "index": self._offsets[-1], "longest": longest}
        text = _checksummed(json.dumps(summary | sizes).encode())
        self._stream.writelines([self._offsets, text, struct.pack("Q", len(text))])
        self._stream.flush()


Fill = Callable[[Writer], Summary]


def _checksummed(content: bytes) -> bytes:
    return struct.pack("I", zlib.crc32(content)) + content


class _File:
    """An open cache file, which still works if it is deleted. Reading a damaged part raises one of `DAMAGE`."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._descriptor = os.dup(stream.fileno())
        end = os.fstat(self._descriptor).st_size - 8
        (length,) = struct.unpack("Q", os.pread(self._descriptor, 8, end))
        self.summary: Summary = json.loads(self._record(end - length, end, MAX_SUMMARY_BYTES))

    def row(self, index: int) -> tuple[Any, ...]:
        start, end = struct.unpack("qq", os.pread(self._descriptor, 16, self.summary["index"] + 8 * index))
        return marshal.loads(self._record(start, end, self.summary["longest"]))

    def _record(self, start: int, end: int, limit: int) -> bytes:
        if start < 0 or not 4 < end - start <= limit:
            raise ValueError("an offset is wrong")
        record = os.pread(self._descriptor, end - start, start)
        if record != _checksummed(content := record[4:]):
            raise ValueError("a checksum is wrong")
        return content

    def __del__(self) -> None:
        os.close(self._descriptor)


class Store:
    """Reads rows from the cache by index. If a row is damaged, the cache is written again from the data files."""

    def __init__(self, file: _File, path: Path | None, fill: Fill | None) -> None:
        """`path` is the place of a shared file. Without `fill`, a damaged one can only be removed."""
        self._file, self._path, self._fill = file, path, fill
        self.summary = file.summary

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        with contextlib.suppress(*DAMAGE):
            return self._file.row(index)
        name = self._path or "the temporary row cache"
        try:
            self._file = self._replacement(index)
            row = self._file.row(index)
        except (*DAMAGE, UserError) as error:
            raise StorageError(f"{name}: row {index} is damaged, and the cache could not be rebuilt: {error}") from None
        print(f"notice: {name}: row {index} was damaged, so the cache was rebuilt", file=sys.stderr, flush=True)
        return row

    def _replacement(self, index: int) -> _File:
        """Return a file in which this row is sound. Another process may have written it already."""
        if self._path:
            # If the shared folder is full or read-only, this process makes a copy of its own.
            with contextlib.suppress(OSError), _locked(self._path):
                with contextlib.suppress(*DAMAGE):
                    if (file := _open(self._path)) and file.row(index):
                        return file
                self._path.unlink(missing_ok=True)
                if self._fill:
                    return _write(self._path, self._fill)
        if not self._fill:
            raise UserError("run the command again")
        return _write_temporary(self._fill)


def dumps(value: Any) -> bytes:
    """Serialise a value so that equal values give equal bytes. Later versions of marshal's format do not."""
    try:
        return marshal.dumps(value, 2)
    except ValueError:
        return marshal.dumps(_plain(value), 2)


def _plain(value: Any) -> Any:
    """Convert values that marshal cannot store, such as Parquet's dates and decimals, to text."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    return value if value is None or type(value) in (str, bytes, int, float, bool) else str(value)


def temporary(fill: Fill) -> Store:
    """Return a store in a temporary file, written by `fill`."""
    return Store(_write_temporary(fill), None, fill)


def existing(path: Path, fill: Fill | None = None) -> Store | None:
    """Return the store at `path`, or None if the file is missing or its summary is damaged."""
    return Store(file, path, fill) if (file := _open(path)) else None


def shared(path: Path, fill: Fill) -> Store:
    """Return the store at `path`, calling `fill` to write it if it is missing.

    If several processes arrive together, one writes while the others wait.
    """
    if store := existing(path, fill):
        return store
    try:
        with _locked(path):
            return Store(_open(path) or _write(path, fill), path, fill)
    except OSError as error:
        raise StorageError(
            f"{path.parent}: the row cache cannot be written ({error.strerror}); set another runs_dir"
        ) from None


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("a") as lock:
        with contextlib.suppress(OSError):  # without file locks, each process writes an identical copy
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _open(path: Path) -> _File | None:
    try:
        with path.open("rb") as stream:
            return _File(stream)
    except DAMAGE:
        return None


def _write_temporary(fill: Fill) -> _File:
    with tempfile.TemporaryFile() as stream:
        writer = Writer(stream)
        writer.finish(fill(writer))
        return _File(stream)


def _write(path: Path, fill: Fill) -> _File:
    draft = path.with_suffix(f".{os.urandom(4).hex()}.draft")
    try:
        with draft.open("wb", 1 << 20) as stream:
            writer = Writer(stream)
            writer.finish(fill(writer))
            os.fsync(stream.fileno())
        if file := _open(path):  # on NFS, replacing it would break its readers
            return file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    with path.open("rb") as written:
        return _File(written)
