"""The checked rows of one split."""

import contextlib
import hashlib
import sys
from pathlib import Path

from trainer.config import Data
from trainer.core import files
from trainer.core.errors import UserError
from trainer.data import builtin, formats, image_files, store
from trainer.data.rows import Parser, Row, named_columns
from trainer.data.sources import Part

SMALL_BYTES = 256 << 10  # less than this is parsed in a moment, so nothing is kept of it
ROW_SETTINGS = {"prompt_column", "answer_column", "response_column", "prompt_template", "system_prompt", "drop_repeats"}


class Dataset:
    def __init__(self, parts: list[Part], data: Data, split: str, whole: bool, folder: Path, keep: bool) -> None:
        """Rows are `whole` conversations, or else prompts. Their copy is in `folder`; `keep` leaves one."""
        self._parts, self._data, self._split, self._whole = parts, data, split, whole
        self._key = f"data.{split}"
        self._stamps = [self._stamp(part) for part in parts]
        keep = keep and sum(stamp[0] for stamp in self._stamps) >= SMALL_BYTES
        digests = [self._digest(part, stamp, folder) for part, stamp in zip(parts, self._stamps, strict=True)]
        # It changes with the content, not with the path.
        self.fingerprint = hashlib.sha256(b"".join(digests)).hexdigest()
        if len(parts) == 1 and not parts[0].path:
            self.fingerprint = parts[0].name

        path = folder / f"{self._copy_name()}.rows"
        self._store = store.shared(path, self._fill) if keep else store.existing(path) or store.temporary(self._fill)
        summary = self._store.summary
        if keep:
            for stamp, digest in zip(self._stamps, digests, strict=True):
                self._remember(stamp, digest, folder)
        self.repeats: int = summary["repeats"]
        self.found = set(summary["found"])  # the parts whose named column some file has
        # Where the first row without a ground truth is.
        self.unanswered = self._where(*summary["unanswered"]) if summary["unanswered"] else None
        self.pictured = self._where(*summary["pictured"]) if summary["pictured"] else None  # the first with images
        self.notices = self._notices(summary)

    def __len__(self) -> int:
        return self._store.summary["rows"]

    def __getitem__(self, index: int) -> Row:
        row = Row(*self._store[range(len(self))[index]])
        return row._replace(images=[self._picture(*image) for image in row.images]) if row.images else row

    def _picture(self, number: int, place: formats.Place, image: bytes | str) -> image_files.Picture:
        """The copy holds paths as they are written, so it serves the same file in any folder."""
        where = f"{self._key}: {self._where(number, place)}"
        return image_files.Picture(where, image_files.resolve(image, self._parts[number].name))

    def _stamp(self, part: Part) -> tuple[int, ...]:
        try:
            status = part.path.stat() if part.path else None
        except OSError as error:
            raise self._unreadable(part, error) from None
        return (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino) if status else (0,)

    def _digest(self, part: Part, stamp: tuple[int, ...], folder: Path) -> bytes:
        if not part.path:
            return part.name.encode()
        with contextlib.suppress(OSError, ValueError):
            if len(known := bytes.fromhex(_memo(stamp, folder).read_text())) == 32:
                return known
        try:
            with part.path.open("rb") as stream:
                return hashlib.file_digest(stream, "sha256").digest()
        except OSError as error:
            raise self._unreadable(part, error) from None

    def _remember(self, stamp: tuple[int, ...], digest: bytes, folder: Path) -> None:
        """So that the ranks need not each read a large file just to learn that it is the same."""
        if stamp[0] >= SMALL_BYTES and not _memo(stamp, folder).exists():
            with contextlib.suppress(OSError):
                files.write_atomic(_memo(stamp, folder), digest.hex())

    def _copy_name(self) -> str:
        """From all that the rows depend on. Runs keep their own copy of this code, so the code counts too."""
        code = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
        parts = [(part.source, formats.kind(part.name), None if part.path else self._split) for part in self._parts]
        settings = self._data.model_dump(include=ROW_SETTINGS)
        everything = (self.fingerprint, parts, settings, self._whole, code, sys.version_info[:2], sys.byteorder)
        return hashlib.sha256(repr(everything).encode()).hexdigest()[:32]

    def _fill(self, writer: store.Writer) -> store.Summary:
        answers: dict[bytes, int | None] = {}  # by prompt; None once two have differed
        rows, conflicts, unanswered, drop = 0, 0, None, self._data.drop_repeats
        found, lacking, pictured = set[str](), dict[str, int](), None
        for number, part in enumerate(self._parts):
            parse, place = Parser(self._data, self._whole, part.source), 0
            try:
                for place, record in self._records(part):
                    row = parse(record)
                    rows += 1
                    if rows > formats.MAX_ROWS:
                        raise ValueError(f"is past the limit of {formats.MAX_ROWS:,} rows; take a part of them")
                    asked = store.dumps((row.messages, row.tools, row.images))
                    prompt = hashlib.blake2b(asked, digest_size=12).digest()
                    answer = hash(str(row.ground_truth))
                    if prompt not in answers:
                        answers[prompt] = answer
                    else:
                        if answers[prompt] not in (answer, None):
                            answers[prompt], conflicts = None, conflicts + 1
                        if drop:
                            continue
                    if not unanswered and not row.answered:
                        unanswered = (number, place)
                    if row.images:
                        row = row._replace(images=[(number, place, image) for image in row.images])
                        pictured = pictured or (number, place)
                        for image in row.images:
                            image_files.check(self._picture(*image))
                    writer.add(tuple(row))
            except (formats.FormatError, ValueError) as error:
                place = error.place if isinstance(error, formats.FormatError) else place
                raise UserError(f"{self._key}: {self._where(number, place)} {error}") from None
            if self._stamp(part) != self._stamps[number]:
                raise UserError(f"{self._key}={part.name}: changed while it was being read; wait until it is written")
            if parse.found is not None:
                found |= parse.found
                lacking = dict.fromkeys(named_columns(self._data, self._whole).keys() - parse.found, number) | lacking
        if not rows:
            raise UserError(f"{self._key}={self._parts[0].name}: has no rows; add some, or name another file")
        counts = {"read": rows, "repeats": rows - len(answers), "conflicts": conflicts}
        return counts | {"unanswered": unanswered, "pictured": pictured, "found": sorted(found), "lacking": lacking}

    def _records(self, part: Part) -> formats.Records:
        return formats.read(part.path) if part.path else enumerate(builtin.TASKS[part.name](self._split), 1)

    def _notices(self, summary: store.Summary) -> list[str]:
        notices = []
        if self.repeats:
            conflicts = f", and {summary['conflicts']:,} prompt(s) have conflicting answers" * (not self._whole)
            fate = "the first of each is kept" if self._data.drop_repeats else "data.drop_repeats=true drops them"
            notices.append(
                f"{self._key}: {self.repeats:,} of {summary['read']:,} rows repeat an earlier "
                f"{'conversation' if self._whole else 'prompt'}{conflicts}; {fate}"
            )
        named = named_columns(self._data, self._whole)
        for part, number in sorted(summary["lacking"].items()):
            notices.append(
                f"{self._key}: {self._parts[number].name} has no `{named[part]}` (data.{part}_column), so it is read "
                "by the recognised columns"
            )
        return notices

    def _where(self, number: int, place: formats.Place) -> str:
        return formats.where(self._parts[number].name, place)

    def _unreadable(self, part: Part, error: OSError) -> UserError:
        return UserError(f"{self._key}={part.name}: cannot be read ({error.strerror}); check its rights")


def _memo(stamp: tuple[int, ...], folder: Path) -> Path:
    return folder / f"{'-'.join(map(str, stamp))}.sha256"
