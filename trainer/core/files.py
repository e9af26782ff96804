"""Reads and writes the run's plain files, in ways that are safe if the process is killed at any moment."""

import contextlib
import io
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomic(path: Path, text: str, *, replace: bool = True, private: bool = False) -> None:
    """Write `text` atomically. With `replace=False`, an existing file is kept, so the first writer wins.

    Only its owner can read a `private` file.
    """
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        draft.touch(0o600 if private else 0o666)
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        sync(draft)
        if replace:
            draft.replace(path)
        else:
            os.link(draft, path)
    except FileExistsError:
        pass
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any, *, private: bool = False) -> None:
    write_atomic(path, json.dumps(value, indent=1) + "\n", private=private)


def read_text(path: Path | str) -> str:
    """Return the file's text, or an empty string if it does not exist."""
    try:
        with io.FileIO(path) as stream:
            return stream.read().decode(errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return ""


def read_json(path: Path | str) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty dict if the file does not exist."""
    return json.loads(read_text(path) or "{}")


def write_note(path: Path, fields: Mapping[str, object], *, replace: bool = True) -> None:
    """Write a note: a file of `key=value` lines, which the batch script can also read and write."""
    lines = (f"{key}={' '.join(str(value).splitlines())}\n" for key, value in fields.items())
    write_atomic(path, "".join(lines), replace=replace)


def read_note(path: Path | str) -> dict[str, str]:
    """Return the fields of a note. If a key is repeated, its last value counts."""
    return dict(line.split("=", 1) for line in read_text(path).split("\n") if "=" in line)


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Return the rows of a JSONL file, skipping any that a kill has left incomplete."""
    rows = []
    for line in read_text(path).split("\n")[:-1]:
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return rows


def last_rows(path: Path | str) -> Iterator[dict[str, Any]]:
    """Yield the rows of `read_rows` in reverse order, reading only as much of the file as is needed."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), io.FileIO(path) as stream:
        end, pending, complete = stream.seek(0, os.SEEK_END), b"", False
        while end:
            size = min(end, 1 << 13)
            end = stream.seek(end - size)
            lines = (stream.read(size) + pending).split(b"\n")
            pending = lines.pop(0) if end else b""
            for line in reversed(lines):
                if complete:
                    with contextlib.suppress(ValueError):
                        yield json.loads(line)
                complete = True
