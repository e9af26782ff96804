"""JSONL files, read by offset so that no rank holds the rows in memory."""

import codecs
import hashlib
import json
import re
from array import array
from bisect import bisect_right
from pathlib import Path

from trainer.data import rows
from trainer.errors import UserError

SPLIT_WORDS = {"train": {"train", "training"}, "eval": {"test", "eval", "val", "valid", "validation", "dev"}}


class JsonLines:
    def __init__(self, spec: str, split: str) -> None:
        self.key = f"data.{split}"
        self.files = self._find(Path(spec), split)
        self.unanswered: str | None = None
        self._offsets = array("q")
        self._ends: list[int] = []
        self._digests: list[bytes] = []
        for path in self.files:
            try:
                self._index(path)
                self._digests.append(_digest(path))
            except OSError as error:
                raise UserError(f"{self.key}={path}: cannot be read ({error.strerror}); check its rights") from None
            self._ends.append(len(self._offsets))
        if not self._offsets:
            raise UserError(f"{self.key}={spec}: has no rows; write one JSON object a line")
        self.fingerprint = hashlib.sha256(b"".join(self._digests)).hexdigest()
        self._stamps = [_stamp(path) for path in self.files]

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> rows.Row:
        number = bisect_right(self._ends, index)
        path = self.files[number]
        if _stamp(path) != self._stamps[number]:
            if _digest(path) != self._digests[number]:
                raise UserError(f"{self.key}={path}: changed while the run was reading it; restore it, then resume")
            self._stamps[number] = _stamp(path)
        with path.open("rb") as stream:
            stream.seek(self._offsets[index])
            return rows.parse(json.loads(stream.readline()), path.stem)

    def _find(self, path: Path, split: str) -> list[Path]:
        if not path.exists():
            raise UserError(f"{self.key}={path}: no such file or folder; give a JSONL file, or a folder of them")
        if not path.is_dir():
            if path.suffix.lower() in (".parquet", ".csv", ".tsv", ".gz", ".zst", ".arrow"):
                raise UserError(f"{self.key}={path}: only plain JSONL is read; convert it to one JSON object a line")
            return [path]
        files = sorted(file for file in path.glob("[!.]*") if file.suffix.lower() == ".jsonl")
        words = {file: set(re.findall(r"[a-z]+", file.stem.lower())) for file in files}
        if any(found & named for found in words.values() for named in SPLIT_WORDS.values()):
            files = [file for file in files if words[file] & SPLIT_WORDS[split]]
        if not files:
            raise UserError(f"{self.key}={path}: holds no .jsonl file for the {split} split; name the file itself")
        return files

    def _index(self, path: Path) -> None:
        with path.open("rb") as stream:
            if stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
                raise UserError(f"{self.key}: {path} is UTF-16; save it as UTF-8")
            offset = 0
            for number, line in enumerate(stream, 1):
                if line.removeprefix(codecs.BOM_UTF8).strip():
                    self._check(line, f"{path}:{number}")
                    self._offsets.append(offset)
                offset += len(line)

    def _check(self, line: bytes, where: str) -> None:
        try:
            row = rows.parse(json.loads(line), "")
        except json.JSONDecodeError as error:
            raise UserError(f"{self.key}: {where} is not JSON ({error.msg}); {_remedy(line.strip())}") from None
        except UnicodeDecodeError:
            raise UserError(f"{self.key}: {where} is not UTF-8; save the file as UTF-8") from None
        except RecursionError:
            raise UserError(f"{self.key}: {where} nests too deeply; flatten it") from None
        except ValueError as error:
            raise UserError(f"{self.key}: {where} {error}") from None
        if not row.answered and self.unanswered is None:
            self.unanswered = where


def _remedy(line: bytes) -> str:
    if b"\r" in line:
        return "its lines end in a bare CR, so save it with LF"
    if line.removeprefix(codecs.BOM_UTF8).startswith(b"["):
        return "it looks like one JSON array, which `jq -c '.[]'` turns into lines"
    return "write one whole object a line"


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _digest(path: Path) -> bytes:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()
