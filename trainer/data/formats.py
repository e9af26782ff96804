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

from trainer.data import documents
from trainer.data.stray_quotes import StrayQuotes

MAX_ROW_BYTES = 64 << 20
MAX_JSON_BYTES = 1 << 30  # a JSON array is parsed in one piece
MAX_ROWS = 50_000_000
MAX_DEPTH = 200  # the JSON parser's own limit
KINDS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
UNREAD = (".arrow", ".bz2", ".xls", ".xlsx", ".xz", ".zip", ".zst")
SURROGATE = re.compile("[\ud800-\udfff]")
UTF16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
QUOTE_AS_TEXT = 'if the " is text, put its cell in quotes and double each " in it'
# How files begin that are often found under a data file's name, and what to say about each.
SIGNATURES = {
    rb"version https://(git-lfs|hawser)": "is a Git LFS pointer, not the data; run `git lfs pull` in its repository",
    rb"(/|(\.\./)*\.git/)annex/objects/": "is a git-annex pointer, not the data; run `git annex get` on it",
    rb"(?i)\s*<(!doctype html|html)[\s>]": "is a web page, not the data; download the raw file",
    rb"PK\x03\x04": "is a zip archive or an Excel workbook; unpack it, or save it as CSV UTF-8",
    rb"\xd0\xcf\x11\xe0": "is an Excel workbook; save it as CSV UTF-8",
    rb"\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY": "is compressed, and not with gzip; unpack it",
    rb"ARROW1\0|\xff\xff\xff\xff": "is an Arrow file, which is not read; write it as Parquet",
    rb"\s*```": "begins with a Markdown fence; remove the ``` lines",
    rb"\{\\rtf": "is rich text (RTF); save it as plain text",
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "is UTF-32; save it as UTF-8",
    rb"(?s).{257}ustar[\0 ][0 ][0\0]": "is a tar archive; unpack it",
}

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
            form = kind(path.name) or "jsonl"
            _check_beginning(stream.peek(512)[:512].removeprefix(codecs.BOM_UTF8), form)
            yield from READERS[form](stream)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise FormatError(0, f"is a damaged gzip file ({error}); copy it again") from None


def _check_beginning(head: bytes, form: str) -> None:
    """Refuse a file whose first bytes show that it is not what its name says."""
    for signature, problem in SIGNATURES.items():
        if re.match(signature, head):
            raise FormatError(0, problem)
    if form != "parquet" and head.startswith(b"PAR1\x15"):
        raise FormatError(0, "is Parquet; name the file .parquet")
    if form in ("csv", "parquet") and re.match(rb'\s*\[?\s*\{\s*"[^"]*"\s*:', head):
        raise FormatError(0, "is JSON; name the file .json")
    if form in ("jsonl", "json") and head[:2] in UTF16:
        raise FormatError(0, "is UTF-16; save it as UTF-8")


def _lines[Text: (str, bytes)](stream: IO[Text]) -> Iterator[tuple[int, Text]]:
    for number in itertools.count(1):
        if not (line := stream.readline(MAX_ROW_BYTES + 1)):
            return
        if len(line) > MAX_ROW_BYTES:
            raise FormatError(number, f"is longer than {MAX_ROW_BYTES >> 20} MiB; write one row per line")
        yield number, line


def _jsonl(stream: io.BufferedReader) -> Records:
    for number, line in _lines(stream):
        if line := line.removeprefix(codecs.BOM_UTF8).strip():
            try:
                record = from_json(line, cache_strings="keys")
            except ValueError as error:
                raise FormatError(number, _not_json(line, error, _jsonl_remedy(line))) from None
            yield number, record


def _jsonl_remedy(line: bytes) -> str:
    if b"\r" in line:
        return "its lines end in a bare CR, so save it with LF line endings"
    if line.startswith(b"["):
        return "it looks like one JSON array, so name the file .json"
    if line == b"{":
        return "its objects are spread over several lines, so write one per line, as `jq -c .` does"
    if not line.startswith((b"{", b'"')) and re.search(rb"[,;\t]", line):
        return "if it is a table, name the file .csv"
    return "write one complete object per line, or one array in a .json file"


def _json(stream: io.BufferedReader) -> Records:
    """Read one JSON value, or else JSONL: `to_json` of pandas and of datasets can write either under this suffix."""
    lines = (line for _, line in _lines(stream) if line.removeprefix(codecs.BOM_UTF8).strip())
    try:  # it is JSONL if a complete object on the first line is followed by more
        is_jsonl = isinstance(from_json(next(lines, b"{}").removeprefix(codecs.BOM_UTF8)), dict) and next(lines, None)
    except (FormatError, ValueError):
        is_jsonl = False
    stream.seek(0)
    if is_jsonl:
        yield from _jsonl(stream)
    elif (text := _whole(stream)) and not text.isspace():
        try:
            document = from_json(text, cache_strings="keys")
        except ValueError as error:
            line = re.search(r"at line (\d+)", str(error))
            several = "trailing characters" in str(error)
            remedy = "write one array, or one object per line, as `jq -c .` does" if several else "fix the syntax"
            raise FormatError(int(line[1]) if line else 0, _not_json(text, error, remedy)) from None
        del text
        try:
            records = documents.rows(document)
        except ValueError as error:
            raise FormatError(0, str(error)) from None
        yield from zip(itertools.count(-1, -1), records)


def _whole(stream: io.BufferedReader) -> bytearray:
    text = bytearray()
    size = 0 if isinstance(stream, gzip.GzipFile) else Path(stream.name).stat().st_size
    while max(size, len(text)) <= MAX_JSON_BYTES and (block := stream.read(1 << 24)):
        text += block if text else block.removeprefix(codecs.BOM_UTF8)
    if max(size, len(text)) > MAX_JSON_BYTES:
        raise FormatError(0, f"is one JSON array of over {MAX_JSON_BYTES >> 20} MiB; write it as JSONL or Parquet")
    return text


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
    if re.match(rb"[\s\[]*\{\s*'", text):
        remedy = "it has Python's single quotes, so write the rows with json.dumps instead of str or print"
    return f"is not JSON ({re.sub(r'line \d+ ', '', str(error))}); {remedy}"


def _csv(stream: io.BufferedReader) -> Records:
    """Read CSV or TSV. Every cell stays text, so `007` and `1/2` arrive as written.

    Arrow's reader is not used because it does not report line numbers.
    """
    encoding = "utf-16" if stream.peek(2)[:2] in UTF16 else "utf-8-sig"  # Excel's "Unicode text" is UTF-16
    lines = _decoded(io.TextIOWrapper(stream, encoding, "surrogateescape", newline=""))
    skipped, first = next(((n, line) for n, line in enumerate(lines) if line.strip(",; \t\r\n")), (0, ""))
    delimiters = "\t,;|" if str(stream.name).lower().endswith((".tsv", ".tsv.gz")) else ",\t;|"  # the first wins a tie
    delimiter = max(delimiters, key=re.sub(r'"[^"]*"', "", first).count)
    if re.fullmatch(r"sep=.\s*", first):  # Excel's line that names the delimiter
        delimiter, first = first[4], "\n"
    csv.field_size_limit(MAX_ROW_BYTES)
    spaced = f"{delimiter} " in first
    reader = csv.reader(itertools.chain([first], lines), delimiter=delimiter, strict=True, skipinitialspace=spaced)
    header: list[str] = []
    line, quotes = skipped + 1, StrayQuotes(delimiter, spaced)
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
                if (end := skipped + reader.line_num) > line:
                    remedy = f'a " opens a cell that runs on to line {end}; {QUOTE_AS_TEXT}'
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
                if skipped + reader.line_num > line:
                    quotes.add(line, cells)
                yield line, record
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise FormatError(line, f'is not CSV ({error}); put the cell in quotes, and double each " in it') from None
    # A program that quotes every cell leaves no stray quote.
    if not first.startswith('"') and (span := quotes.swallowed()):
        raise FormatError(
            span[0],
            f'has a " that opens a cell, which runs on to line {span[1]} and swallows the rows between; '
            f"{QUOTE_AS_TEXT}, and if the cell does span these lines, put the column names in quotes too",
        )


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
