"""Resolves `data.train` and `data.eval` to the files that hold the rows."""

import glob
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from trainer.config import BUILTIN, Data
from trainer.config.entries import GYM
from trainer.core.errors import UserError
from trainer.data import builtin, formats, generated, hosted
from trainer.models import hub

# By split and by its value in the settings: the files that the value stood for at submission, and where to read each.
Pinned = Mapping[tuple[str, str], Mapping[Path, Path]]
UNPINNED: Pinned = {}


@dataclass(frozen=True)
class Part:
    """One file of a split, or one built-in task."""

    name: str  # a file's path, or a built-in task
    source: str  # the `data_source` of rows that have none
    copy: Path | None = None  # where the run keeps the file as it was at submission

    @property
    def path(self) -> Path | None:
        return None if self.name.startswith(BUILTIN) else self.copy or Path(self.name)


def select(data: Data, split: str, spec: str, cache: hub.Cache) -> hosted.Selection | None:
    """Return the files that `spec` selects on the hub, or None if it is not a hub id."""
    if not (parsed := hosted.Spec.parse(spec)):
        return None
    trained = (hosted.Spec.parse(other) for other in data.specs("train"))
    return hosted.select(parsed, split, cache, any(other and other.name == parsed.name for other in trained))


def parts(
    data: Data,
    split: str,
    cache: hub.Cache,
    pinned: Pinned = UNPINNED,
    folder: Path = Path(),
    keep: bool = False,
    name: str = "",
) -> list[Part]:
    """Return the files of a source in order, downloading those that are on the hub. `name` is the source's own.

    A generator's rows are looked for in `folder`, and with `keep` are written there.
    """
    found: list[tuple[Part, str]] = []  # each with a longer source name, which is used if the short one is ambiguous
    for spec in data.specs(split):
        if spec.startswith(BUILTIN):
            if spec not in builtin.TASKS:
                raise UserError(f"data.{split}={spec}: no such built-in task; choose {' or '.join(builtin.TASKS)}")
            found.append((Part(spec, spec.removeprefix(BUILTIN)), ""))
        elif spec.startswith(GYM):
            copies = pinned.get((split, spec), {})
            for path in copies or [generated.file(spec, split, folder, keep)]:
                found.append((Part(str(path), name, copies.get(path)), ""))
        elif selection := select(data, split, spec, cache):
            source, within = selection.repository.name, f"{selection.config}/{selection.split}"
            found += [(Part(str(path), source), f"{source}/{within}") for path in selection.download(cache)]
        else:
            copies = pinned.get((split, spec), {})
            for path in copies or local(spec, split):
                stem = hosted.SHARD.sub("", Path(path.name.removesuffix(".gz")).stem)
                found.append((Part(str(path), stem, copies.get(path)), f"{path.parent.name}/{stem}"))
    if name:
        return [replace(part, source=name) for part, _ in found]
    # Metrics are kept by source, so gsm8k/test.jsonl and math/test.jsonl must not both be `test`.
    shared = Counter(source for source, _ in {(part.source, longer) for part, longer in found})
    return [replace(part, source=longer) if shared[part.source] > 1 else part for part, longer in found]


def local(spec: str, split: str) -> list[Path]:
    """Return the files that a local path or glob stands for."""
    setting = f"data.{split}={spec}"
    # The functions of os.path return False, instead of raising, if the name is too long.
    if os.path.isdir(spec):  # noqa: PTH112
        return _in_folder(Path(spec), split, setting)
    if os.path.isfile(spec):  # noqa: PTH113
        return [Path(spec)]
    if os.path.exists(spec):  # noqa: PTH110
        raise UserError(f"{setting}: is a pipe or a device, which a job cannot read again; write it to a file")
    if not glob.has_magic(spec):
        remedy = "write several as [a,b]" if "," in spec else "give a file, a folder, a glob or a hub id (OWNER/NAME)"
        raise UserError(f"{setting}: no such file or folder; {remedy}")
    if files := sorted(path for path in map(Path, glob.glob(spec, recursive=True)) if not path.is_dir()):  # noqa: PTH207
        return files
    raise UserError(f"{setting}: matches no file; check the pattern")


def _in_folder(folder: Path, split: str, setting: str) -> list[Path]:
    """Return the split's data files in the folder, or else those one level down, as in a copy of a hub data set."""
    for pattern in ("[!.]*", "[!.]*/[!.]*"):
        files = sorted(path for path in folder.glob(pattern) if formats.kind(path.name))
        if files := [path for path in files if path.name not in hosted.METADATA]:
            break
    words = {path: hosted.split_in_name(str(path.relative_to(folder))) for path in files}
    if any(words.values()):
        files = [path for path in files if words[path] in hosted.SPLIT_NAMES[split]]
    if not files:
        raise UserError(f"{setting}: holds no JSONL, JSON, CSV or Parquet file for this split; name the file itself")
    for other in files:
        if formats.kind(other.name) != formats.kind(files[0].name) or (
            other.parent != files[0].parent and any(words.values())
        ):
            raise UserError(
                f"{setting}: holds both {files[0].relative_to(folder)} and {other.relative_to(folder)}, which may be "
                "the same rows; name the files with a glob or a list"
            )
    return files
