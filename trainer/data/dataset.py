"""The checked rows of one split, with random access through the row cache."""

import contextlib
import functools
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer.config import Data
from trainer.core import files
from trainer.core.errors import UserError
from trainer.data import builtin, formats, image_files, remarks, store
from trainer.data.rows import Parser, Row, SkippedRowError, named_columns
from trainer.data.sources import Part

SMALL_BYTES = 256 << 10  # data smaller than this is parsed in a moment, so it is not cached
ROW_SETTINGS = {"prompt_column", "answer_column", "response_column", "prompt_template", "system_prompt", "drop_repeats"}
MAX_OPEN_STORES = 32

# What this process has learned about data, so that the runs of a sweep share it even without a cache file.
_digests: dict[tuple[int, ...], bytes] = {}
_stores: dict[Path, store.Store] = {}


class Dataset:
    """The rows of `data.train` or `data.eval`. Creating it parses and checks every row, unless they are cached."""

    def __init__(
        self,
        parts: list[Part],
        data: Data,
        split: str,
        conversations: bool,
        folder: Path,
        keep: bool,
        max_rows: int = formats.MAX_ROWS,
        environment: bool = False,
    ) -> None:
        """Read `parts` as prompts, or with `conversations` as complete conversations for SFT.

        `folder` holds the row cache. A cache file is always read if it exists, but is written only with `keep`. The
        rows for an `environment` keep their records.
        """
        self._parts, self._data, self._split, self._conversations = parts, data, split, conversations
        self._key, self._max_rows, self._environment = f"data.{split}", max_rows, environment
        self._stamps = [self._stamp(part) for part in parts]
        self._keep = keep and sum(stamp[0] for stamp in self._stamps) >= SMALL_BYTES
        digests = [self._digest(part, stamp, folder) for part, stamp in zip(parts, self._stamps, strict=True)]
        # The fingerprint depends on the content of the files, and not on their paths.
        self.fingerprint = hashlib.sha256(b"".join(digests)).hexdigest()
        if len(parts) == 1 and not parts[0].path:
            self.fingerprint = parts[0].name

        self._path = folder / f"{self._cache_name()}.rows"
        self._store = self._open(self._path, self._fill)
        summary = self._store.summary
        if self._keep:
            for stamp, digest in zip(self._stamps, digests, strict=True):
                self._remember(stamp, digest, folder)
        self.repeats: int = summary["repeats"]
        # The parts (prompt, answer, response) whose configured column is in some file.
        self.found = set(summary["found"])
        # The file and line of the first row without a ground truth, and of the first row with images.
        self.first_without_answer = self._where(*summary["unanswered"]) if summary["unanswered"] else None
        self.first_with_images = self._where(*summary["pictured"]) if summary["pictured"] else None
        self.notices = self._notices(summary)

    def __len__(self) -> int:
        return self._store.summary["rows"]

    def __getitem__(self, index: int) -> Row:
        number, location, *fields = self._store[range(len(self))[index]]
        row = Row(*fields)
        return row._replace(images=[self._image_file(number, location, i) for i in row.images]) if row.images else row

    def where(self, index: int) -> str:
        """Return the file and the line of a row, as `FILE:LINE` or `FILE row N`."""
        return self._where(*self._store[range(len(self))[index]][:2])

    def derived(self, inputs: object, compute: Callable[[], Any]) -> Any:
        """Return the result of `compute`, which is cached like the rows and must be a JSON value.

        `inputs` is whatever the result depends on besides the rows and this package. Its `repr` names the result.
        """
        name = hashlib.sha256(repr((self._path.name, inputs)).encode()).hexdigest()[:32]
        path = self._path.with_name(f"{name}.derived")
        return self._open(path, lambda _: {"value": compute()}).summary["value"]

    def remarks(self, reads_extra_info: bool, taken: remarks.Taken, has_tools: bool) -> list[str]:
        """Return notices about the parts of rows that are left out. A reward may read those in `extra_info`."""
        found = remarks.notices(self._store.summary["remarks"], self._where, reads_extra_info, taken, has_tools)
        return [f"{self._key}: {notice}" for notice in found]

    def _open(self, path: Path, fill: Callable[[store.Writer], store.Summary]) -> store.Store:
        if self._keep:
            return store.shared(path, fill)
        opened = _stores.pop(path.absolute(), None) or store.existing(path, fill) or store.temporary(fill)
        _stores[path.absolute()] = opened
        if len(_stores) > MAX_OPEN_STORES:
            del _stores[next(iter(_stores))]
        return opened

    def _image_file(self, number: int, location: formats.Location, image: bytes | str) -> image_files.ImageFile:
        """Resolve one image of a row. The cache holds paths as written, so it stays valid if the data is moved."""
        where = f"{self._key}: {self._where(number, location)}"
        return image_files.ImageFile(where, image_files.resolve(image, self._parts[number].name))

    def _stamp(self, part: Part) -> tuple[int, ...]:
        try:
            status = part.path.stat() if part.path else None
        except OSError as error:
            raise self._unreadable(part, error) from None
        return (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino) if status else (0,)

    def _digest(self, part: Part, stamp: tuple[int, ...], folder: Path) -> bytes:
        if not part.path:
            return part.name.encode()
        if stamp in _digests:
            return _digests[stamp]
        with contextlib.suppress(OSError, ValueError):
            known = bytes.fromhex(_memo(stamp, folder).read_text())
            if len(known) == 64 and known[:32] == known[32:]:  # it is stored twice, so that damage shows
                return known[:32]
            _memo(stamp, folder).unlink()
        try:
            with part.path.open("rb") as stream:
                digest = hashlib.file_digest(stream, "sha256").digest()
        except OSError as error:
            raise self._unreadable(part, error) from None
        if stamp[0] >= SMALL_BYTES:
            _digests[stamp] = digest
        return digest

    def _remember(self, stamp: tuple[int, ...], digest: bytes, folder: Path) -> None:
        """Store a large file's hash, so that the ranks need not each read the file to learn that it is unchanged."""
        if stamp[0] >= SMALL_BYTES and not _memo(stamp, folder).exists():
            with contextlib.suppress(OSError):
                files.write_atomic(_memo(stamp, folder), digest.hex() * 2)

    def _cache_name(self) -> str:
        """Return a hash of everything that the parsed rows depend on.

        That includes the source of this package, because each run keeps its own copy of the code.
        """
        parts = [(part.source, formats.kind(part.name), None if part.path else self._split) for part in self._parts]
        settings = self._data.model_dump(include=ROW_SETTINGS)
        kind = (self._conversations, self._environment)
        everything = (self.fingerprint, parts, settings, kind, _code_digest(), sys.version_info[:2], sys.byteorder)
        return hashlib.sha256(repr(everything).encode()).hexdigest()[:32]

    def _fill(self, writer: store.Writer) -> store.Summary:
        """Parse, check and write every row. Return the counts and locations that are cached with them."""
        answers: dict[bytes, int | None] = {}  # a hash of each prompt's ground truth; None once two rows have disagreed
        rows, conflicts, first_without_answer, drop = 0, 0, None, self._data.drop_repeats
        found, lacking, first_with_images = set[str](), dict[str, int](), None
        noted, skipped, first_skipped = remarks.Remarks(self._data), 0, None
        for number, part in enumerate(self._parts):
            parse, location = Parser(self._data, self._conversations, part.source, noted, self._environment), 0
            try:
                for location, record in self._records(part):
                    noted.place = (number, location)
                    try:
                        row = parse(record)
                    except SkippedRowError as reason:
                        skipped, first_skipped = skipped + 1, first_skipped or (number, location, str(reason))
                        continue
                    rows += 1
                    if rows > self._max_rows:
                        raise ValueError(f"is past the limit of {self._max_rows:,} rows; use a subset")
                    encoded = store.dumps((row.messages, row.tools, row.images, row.columns))
                    prompt = hashlib.blake2b(encoded, digest_size=12).digest()
                    answer = hash(str(row.ground_truth))
                    if prompt not in answers:
                        answers[prompt] = answer
                    else:
                        if answers[prompt] not in (answer, None):
                            answers[prompt], conflicts = None, conflicts + 1
                        if drop:
                            continue
                    if not first_without_answer and not row.answered:
                        first_without_answer = (number, location)
                    if row.images:
                        first_with_images = first_with_images or (number, location)
                        for image in row.images:
                            image_files.check(self._image_file(number, location, image))
                    writer.add((number, location, *row))
            except (formats.FormatError, ValueError) as error:
                location = error.location if isinstance(error, formats.FormatError) else location
                raise UserError(f"{self._key}: {self._where(number, location)} {error}") from None
            if self._stamp(part) != self._stamps[number]:
                raise UserError(f"{self._key}={part.name}: changed while it was being read; retry when it is complete")
            if parse.found is not None:
                found |= parse.found
                named = named_columns(self._data, self._conversations)
                lacking = dict.fromkeys(named.keys() - parse.found, number) | lacking
        if not rows and first_skipped:
            where = self._where(*first_skipped[:2])
            raise UserError(
                f"{self._key}: has no usable row: {where} {first_skipped[2]}; fix the file, or name another"
            )
        if not rows:
            raise UserError(f"{self._key}={self._parts[0].name}: has no rows; add some, or name another file")
        counts = {"read": rows, "repeats": rows - len(answers), "conflicts": conflicts}
        return counts | {
            "unanswered": first_without_answer,
            "pictured": first_with_images,
            "found": sorted(found),
            "lacking": lacking,
            "skipped": first_skipped and (skipped, *first_skipped),
            "remarks": noted.to_record(),
        }

    def _records(self, part: Part) -> formats.Records:
        return formats.read(part.path) if part.path else enumerate(builtin.TASKS[part.name](self._split), 1)

    def _notices(self, summary: store.Summary) -> list[str]:
        notices = []
        if self.repeats:
            conflicts = f", and {summary['conflicts']:,} prompt(s) have conflicting answers" * (not self._conversations)
            outcome = (
                "only the first of each is kept" if self._data.drop_repeats else "data.drop_repeats=true drops them"
            )
            notices.append(
                f"{self._key}: {self.repeats:,} of {summary['read']:,} rows repeat an earlier "
                f"{'conversation' if self._conversations else 'prompt'}{conflicts}; {outcome}"
            )
        if summary["skipped"]:
            count, number, location, reason = summary["skipped"]
            first = self._where(number, location)
            notices.append(f"{self._key}: {count:,} unusable row(s) are skipped; the first, {first}, {reason}")
        named = named_columns(self._data, self._conversations)
        for part, number in sorted(summary["lacking"].items()):
            notices.append(
                f"{self._key}: {self._parts[number].name} has no `{named[part]}` (data.{part}_column), so the "
                "default column names are used for that file"
            )
        return notices

    def _where(self, number: int, location: formats.Location) -> str:
        return formats.where(self._parts[number].name, location)

    def _unreadable(self, part: Part, error: OSError) -> UserError:
        return UserError(f"{self._key}={part.name}: cannot be read ({error.strerror}); check its permissions")


def _memo(stamp: tuple[int, ...], folder: Path) -> Path:
    """Return the file that stores the hash of a data file with this size, these times and this inode."""
    return folder / f"{'-'.join(map(str, stamp))}.digest"


@functools.cache
def _code_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sources)).hexdigest()
