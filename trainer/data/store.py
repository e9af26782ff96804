"""A file of rows that is written once and read by index, so that no rank holds the rows or parses them again.

It has the rows in marshal's form, the offset of each, a summary as JSON, and that summary's length.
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
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._offsets = stream, array("Q", [0])

    def add(self, row: tuple[Any, ...]) -> None:
        self._offsets.append(self._offsets[-1] + self._stream.write(dumps(row)))

    def finish(self, summary: Summary) -> None:
        text = json.dumps(summary | {"rows": len(self._offsets) - 1, "index": self._offsets[-1]}).encode()
        self._stream.writelines([self._offsets, text, struct.pack("Q", len(text))])
        self._stream.flush()


class Store:
    """Stays readable if the file is deleted."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        end = os.fstat(stream.fileno()).st_size - 8
        (size,) = struct.unpack("Q", self._read(end, 8))
        if size > end:
            raise ValueError("the file is cut short")
        self.summary: Summary = json.loads(self._read(end - size, size))

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        start, end = struct.unpack("QQ", self._read(self.summary["index"] + 8 * index, 16))
        return marshal.loads(self._read(start, end - start))

    def __del__(self) -> None:
        self._stream.close()

    def _read(self, start: int, size: int) -> bytes:
        return os.pread(self._stream.fileno(), size, start)


def dumps(value: Any) -> bytes:
    """Equal values give equal bytes, which later versions of the format do not promise."""
    try:
        return marshal.dumps(value, 2)
    except ValueError:
        return marshal.dumps(_plain(value), 2)


def _plain(value: Any) -> Any:
    """Parquet's dates and decimals become text."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    return value if value is None or type(value) in (str, bytes, int, float, bool) else str(value)


def temporary(fill: Callable[[Writer], Summary]) -> Store:
    stream = tempfile.TemporaryFile()  # noqa: SIM115 - the store closes it
    try:
        writer = Writer(stream)
        writer.finish(fill(writer))
    except BaseException:
        stream.close()
        raise
    return Store(stream)


def existing(path: Path) -> Store | None:
    """None if it is missing or damaged."""
    try:
        return Store(path.open("rb"))
    except (OSError, ValueError, struct.error):
        return None


def shared(path: Path, fill: Callable[[Writer], Summary]) -> Store:
    """Of processes that come at once, one writes while the others wait."""
    if store := existing(path):
        return store
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("a") as lock:
            with contextlib.suppress(OSError):  # without locks each writes a copy, and they are all the same
                fcntl.flock(lock, fcntl.LOCK_EX)
            return existing(path) or _write(path, fill)
    except OSError as error:
        raise StorageError(
            f"{path.parent}: cannot hold the data's copy ({error.strerror}); set another runs_dir"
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
