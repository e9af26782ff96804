"""The row cache: a file that is written once and read by index, so that no rank holds or parses all the rows.

The file contains, in order: the rows in marshal format, the offset of each, a JSON summary, and the summary's length.
"""

import contextlib
import fcntl
import json
import marshal
import os
import struct
import tempfile
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from trainer.core.errors import StorageError

Summary = dict[str, Any]


class Writer:
    """Appends rows to a cache file. `finish` adds the offsets and the summary."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._offsets = stream, array("Q", [0])

    def add(self, row: tuple[Any, ...]) -> None:
        self._offsets.append(self._offsets[-1] + self._stream.write(dumps(row)))

    def finish(self, summary: Summary) -> None:
        text = json.dumps(summary | {"rows": len(self._offsets) - 1, "index": self._offsets[-1]}).encode()
        self._stream.writelines([self._offsets, text, struct.pack("Q", len(text))])
        self._stream.flush()


class Store:
    """Reads rows from a cache file by index. It keeps the file open, so it still works if the file is deleted."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        end = os.fstat(stream.fileno()).st_size - 8
        (size,) = struct.unpack("Q", self._read(end, 8))
        if size > end:
            raise ValueError("the file is truncated")
        self.summary: Summary = json.loads(self._read(end - size, size))

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        start, end = struct.unpack("QQ", self._read(self.summary["index"] + 8 * index, 16))
        return marshal.loads(self._read(start, end - start))

    def __del__(self) -> None:
        self._stream.close()

    def _read(self, start: int, size: int) -> bytes:
        return os.pread(self._stream.fileno(), size, start)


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


def temporary(fill: Callable[[Writer], Summary]) -> Store:
    """Return a store in a temporary file, written by `fill`."""
    stream = tempfile.TemporaryFile()  # noqa: SIM115 - the store closes it
    try:
        writer = Writer(stream)
        writer.finish(fill(writer))
    except BaseException:
        stream.close()
        raise
    return Store(stream)


def existing(path: Path) -> Store | None:
    """Return the store at `path`, or None if the file is missing or damaged."""
    try:
        return Store(path.open("rb"))
    except (OSError, ValueError, struct.error):
        return None


def shared(path: Path, fill: Callable[[Writer], Summary]) -> Store:
    """Return the store at `path`, calling `fill` to write it if it is missing.

    If several processes arrive together, one writes while the others wait.
    """
    if store := existing(path):
        return store
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("a") as lock:
            with contextlib.suppress(OSError):  # without file locks, each process writes an identical copy
                fcntl.flock(lock, fcntl.LOCK_EX)
            return existing(path) or _write(path, fill)
    except OSError as error:
        raise StorageError(
            f"{path.parent}: the row cache cannot be written ({error.strerror}); set another runs_dir"
        ) from None


def _write(path: Path, fill: Callable[[Writer], Summary]) -> Store:
    draft = path.with_suffix(f".{os.urandom(4).hex()}.draft")
    try:
        with draft.open("wb", 1 << 20) as stream:
            writer = Writer(stream)
            writer.finish(fill(writer))
            os.fsync(stream.fileno())
        if store := existing(path):  # on NFS, replacing it would break its readers
            return store
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return Store(path.open("rb"))
