"""From `data.train` or `data.eval` to the files that hold the rows."""

import glob
import os
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from trainer.config import BUILTIN, Data
from trainer.config.data import listed
from trainer.core.errors import UserError
from trainer.data import builtin, formats, hosted, splits
from trainer.models import hub


@dataclass(frozen=True)
class Part:
    name: str  # a file's path, or a built-in task
    source: str  # the `data_source` of rows that have none

    @property
    def path(self) -> Path | None:
        return None if self.name.startswith(BUILTIN) else Path(self.name)


def specs(data: Data, split: str) -> list[str]:
    return listed(data.train if split == "train" else data.held_out)


def select(data: Data, split: str, spec: str, cache: hub.Cache) -> hosted.Selection | None:
    """None unless `spec` is on the hub."""
    if not (parsed := hosted.Spec.parse(spec)):
        return None
    trained = (hosted.Spec.parse(other) for other in specs(data, "train"))
    return hosted.select(parsed, split, cache, any(other and other.name == parsed.name for other in trained))


def parts(data: Data, split: str, cache: hub.Cache) -> list[Part]:
    found: list[tuple[Part, str]] = []  # each with what tells it from another of the same name
    for spec in specs(data, split):
        if spec.startswith(BUILTIN):
            if spec not in builtin.TASKS:
                raise UserError(f"data.{split}={spec}: no such built-in task; choose {' or '.join(builtin.TASKS)}")
            found.append((Part(spec, spec.removeprefix(BUILTIN)), ""))
        elif selection := select(data, split, spec, cache):
            source, within = selection.repository.name, f"{selection.config}/{selection.split}"
            found += [(Part(str(path), source), f"{source}/{within}") for path in selection.download(cache)]
        else:
            stems = {
                path: splits.SHARD.sub("", Path(path.name.removesuffix(".gz")).stem) for path in local(spec, split)
            }
            found += [(Part(str(path), stem), f"{path.parent.name}/{stem}") for path, stem in stems.items()]
    # Metrics are kept by source, so gsm8k/test.jsonl and math/test.jsonl must not both be `test`.
    shared = Counter(source for source, _ in {(part.source, longer) for part, longer in found})
    return [replace(part, source=longer) if shared[part.source] > 1 else part for part, longer in found]


def local(spec: str, split: str) -> list[Path]:
    setting = f"data.{split}={spec}"
    if os.path.isdir(spec):  # noqa: PTH112 - false, and no error, for a name that is too long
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
    """Its data files, or else those a level down, as in a copy of a hub data set."""
    for pattern in ("[!.]*", "[!.]*/[!.]*"):
        files = sorted(path for path in folder.glob(pattern) if formats.kind(path.name))
        if files := [path for path in files if path.name not in hosted.METADATA]:
            break
    words = {path: splits.named_in(str(path.relative_to(folder))) for path in files}
    if any(words.values()):
        files = [path for path in files if words[path] in splits.WORDS[split]]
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
