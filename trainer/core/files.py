"""Plain files that a kill cannot leave half-written."""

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


def write_atomic(path: Path, text: str, *, replace: bool = True) -> None:
    """Write all of `text` or nothing. With `replace=False` the first writer wins."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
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


def write_json(path: Path, value: Any) -> None:
    write_atomic(path, json.dumps(value, indent=1) + "\n")


def read_text(path: Path | str) -> str:
    """The file's text, or nothing if it does not exist."""
    try:
        with io.FileIO(path) as stream:
            return stream.read().decode(errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return ""


def read_json(path: Path | str) -> dict[str, Any]:
    return json.loads(read_text(path) or "{}")


def write_note(path: Path, fields: Mapping[str, object], *, replace: bool = True) -> None:
    """A note is `key=value` lines, the one format that the batch script also reads and writes."""
    lines = (f"{key}={' '.join(str(value).splitlines())}\n" for key, value in fields.items())
    write_atomic(path, "".join(lines), replace=replace)


def read_note(path: Path | str) -> dict[str, str]:
    """The last value of each key."""
    return dict(line.split("=", 1) for line in read_text(path).split("\n") if "=" in line)


def read_rows(path: Path) -> list[dict[str, Any]]:
    """The rows of a JSONL file, but for one that a kill has cut short."""
    rows = []
    for line in read_text(path).split("\n")[:-1]:
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return rows


def last_rows(path: Path | str) -> Iterator[dict[str, Any]]:
    """As `read_rows`, but the last first, and reading no more than is asked for."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), io.FileIO(path) as stream:
        end, pending, whole = stream.seek(0, os.SEEK_END), b"", False
        while end:
            size = min(end, 1 << 13)
            end = stream.seek(end - size)
            lines = (stream.read(size) + pending).split(b"\n")
            pending = lines.pop(0) if end else b""
            for line in reversed(lines):
                if whole:
                    with contextlib.suppress(ValueError):
                        yield json.loads(line)
                whole = True
