"""Reads the records of a JSONL, JSON, CSV or Parquet file, each with its line or row number."""

import codecs
import contextlib
import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import IO, Any, cast

from pydantic_core import from_json

MAX_ROW_BYTES = 64 << 20
MAX_JSON_BYTES = 1 << 30  # a JSON array is parsed in one piece
MAX_ROWS = 50_000_000
MAX_DEPTH = 200  # the JSON parser's own limit
KINDS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
UNREAD = (".arrow", ".bz2", ".xls", ".xlsx", ".xz", ".zip", ".zst")
SURROGATE = re.compile("[\ud800-\udfff]")
UTF16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)

# A line number, counted from 1. In a file without lines, it is the negated row number. 0 means the whole file.
Location = int
Records = Iterator[tuple[Location, Any]]


class FormatError(Exception):
    """A file cannot be parsed at `location`. The message continues a sentence that begins with the file's name."""

    def __init__(self, location: Location, problem: str) -> None:
        super().__init__(problem)
        self.location = location


def where(name: str, location: Location) -> str:
    """Format a location for a message, as `FILE:LINE`, `FILE row N` or `FILE`."""
    return f"{name}:{location}" if location > 0 else f"{name} row {-location}" if location else name


def kind(name: str) -> str | None:
    """Return the format that a file's suffix stands for, or None if the suffix is unknown."""
    return KINDS.get(PurePath(name.lower().removesuffix(".gz")).suffix)


def read(path: Path) -> Records:
    """Yield each record with its location. A file with an unknown suffix is read as JSONL."""
    if path.suffix.lower() in UNREAD:
        raise FormatError(0, f"is {path.suffix}, which is not read; give JSONL, JSON, CSV, TSV or Parquet")
    try:
        with path.open("rb") as raw:
            stream = cast(io.BufferedReader, gzip.open(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw)  # noqa: SIM115
            yield from READERS[kind(path.name) or "jsonl"](stream)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise FormatError(0, f"is a damaged gzip file ({error}); copy it again") from None


def _lines[Text: (str, bytes)](stream: IO[Text]) -> Iterator[tuple[int, Text]]:
    for number in itertools.count(1):
        if not (line := stream.readline(MAX_ROW_BYTES + 1)):
            return
        if len(line) > MAX_ROW_BYTES:
            raise FormatError(number, f"is longer than {MAX_ROW_BYTES >> 20} MiB; write one row per line")
        yield number, line


def _jsonl(stream: io.BufferedReader) -> Records:
    _refuse_utf16(stream)
    for number, line in _lines(stream):
        if line := line.removeprefix(codecs.BOM_UTF8).strip():
            try:
                record = from_json(line, cache_strings="keys")
            except ValueError as error:
                remedy = "write one complete object per line, or one array in a .json file"
                if b"\r" in line:
                    remedy = "its lines end in a bare CR, so save it with LF line endings"
                elif line.startswith(b"["):
                    remedy = "it looks like one JSON array, so name the file .json"
                raise FormatError(number, _not_json(line, error, remedy)) from None
            yield number, record


def _json(stream: io.BufferedReader) -> Records:
    """Read one JSON array, or else JSONL: `to_json` of pandas and of datasets can write either under this suffix."""
    _refuse_utf16(stream)
    if not stream.peek(1).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
        yield from _jsonl(stream)
        return
    text = bytearray()
    size = 0 if isinstance(stream, gzip.GzipFile) else Path(stream.name).stat().st_size
    while max(size, len(text)) <= MAX_JSON_BYTES and (block := stream.read(1 << 24)):
        text += block if text else block.removeprefix(codecs.BOM_UTF8)
    if max(size, len(text)) > MAX_JSON_BYTES:
        raise FormatError(0, f"is one JSON array of over {MAX_JSON_BYTES >> 20} MiB; write it as JSONL or Parquet")
    try:
        records = from_json(text, cache_strings="keys")
    except ValueError as error:
        line = re.search(r"at line (\d+)", str(error))
        raise FormatError(int(line[1]) if line else 0, _not_json(text, error, "fix the syntax")) from None
    yield from zip(itertools.count(-1, -1), records)


def _refuse_utf16(stream: io.BufferedReader) -> None:
    if stream.peek(2)[:2] in UTF16:
        raise FormatError(0, "is UTF-16; save it as UTF-8")


def _not_json(text: bytes | bytearray, error: ValueError, remedy: str) -> str:
    try:
        text.decode()
    except UnicodeDecodeError:
        return "is not UTF-8; save the file as UTF-8"
    if "recursion" in str(error):
        return f"nests deeper than {MAX_DEPTH} levels; flatten it"
    if re.search("surrogate|hex escape|code point", str(error)):  # no tokenizer accepts a lone surrogate
        with contextlib.suppress(ValueError, AttributeError, RecursionError):
            for name, value in json.loads(text).items():
                if SURROGATE.search(json.dumps(value, ensure_ascii=False)):
                    return f"`{name}` holds half of a surrogate pair, probably from a truncated emoji; remove it"
        return "holds half of a surrogate pair, probably from a truncated emoji; remove it"
    return f"is not JSON ({re.sub(r'line \d+ ', '', str(error))}); {remedy}"


def _csv(stream: io.BufferedReader) -> Records:
    """Read CSV or TSV. Every cell stays text, so `007` and `1/2` arrive as written.

    Arrow's reader is not used because it does not report line numbers.
    """
    encoding = "utf-16" if stream.peek(2)[:2] in UTF16 else "utf-8-sig"  # Excel's "Unicode text" is UTF-16
    lines = _decoded(io.TextIOWrapper(stream, encoding, "surrogateescape", newline=""))
    skipped, first = next(((n, line) for n, line in enumerate(lines) if line.strip(",; \t\r\n")), (0, ""))
    delimiter = max(",\t;|", key=re.sub(r'"[^"]*"', "", first).count)
    if re.fullmatch(r"sep=.\s*", first):  # Excel's line that names the delimiter
        delimiter, first = first[4], "\n"
    csv.field_size_limit(MAX_ROW_BYTES)
    spaced = f"{delimiter} " in first
    reader = csv.reader(itertools.chain([first], lines), delimiter=delimiter, strict=True, skipinitialspace=spaced)
    header: list[str] = []
    line = skipped + 1
    remedy = f"begin the file with the column names, and quote any cell that contains {delimiter!r}"
    try:
        for cells in reader:
            if not "".join(cells).strip():
                pass
            elif not header:
                header, top = [cell.strip() for cell in cells], cells
                for name in (name for name, count in Counter(header).items() if name and count > 1):
                    raise FormatError(line, f"names the column `{name}` twice; rename one")
            elif len(cells) != len(header):
                raise FormatError(
                    line,
                    f"has {len(cells)} cells, but the header ({delimiter.join(top)!r:.80}) has {len(header)}; "
                    + remedy,
                )
            elif cells != top:  # concatenated files repeat the header
                record = {name: cell or None for name, cell in zip(header, cells, strict=True)}
                if cells[-1].strip() and not header[-1]:
                    raise FormatError(line, f"has {cells[-1]!r:.40} in a column without a name; {remedy}")
                record.pop("", None)  # pandas writes its index as a column without a name
                yield line, record
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise FormatError(line, f'is not CSV ({error}); put the cell in quotes, and double each " in it') from None


def _decoded(stream: IO[str]) -> Iterator[str]:
    try:
        for number, line in _lines(stream):
            if not line.isascii() and SURROGATE.search(line):
                raise FormatError(number, "is not UTF-8; save the file as CSV UTF-8")
            if "\0" in line:
                raise FormatError(number, "holds a NUL, so it may be UTF-16; remove the NUL, or save it as CSV UTF-8")
            yield line.removeprefix("\ufeff")
    except UnicodeError:
        raise FormatError(0, "is damaged UTF-16; save the file as CSV UTF-8") from None


def _parquet(stream: io.BufferedReader) -> Records:
    import pyarrow.parquet  # type: ignore[import-untyped]

    try:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        if file.metadata.num_rows > MAX_ROWS:
            raise FormatError(0, f"has over {MAX_ROWS:,} rows; use a subset")
        batches = (batch.to_pylist() for batch in file.iter_batches(1024, use_threads=False))
        yield from zip(itertools.count(-1, -1), itertools.chain.from_iterable(batches))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise FormatError(0, f"is not readable Parquet ({error!s:.120}); write or copy it again") from None


READERS: dict[str, Callable[[io.BufferedReader], Records]] = {
    "jsonl": _jsonl,
    "json": _json,
    "csv": _csv,
    "parquet": _parquet,
}
