"""Finds the files of a config and a split in a data set on the Hugging Face hub.

The hub's conventions for file names, which tell the split and the shard, also apply to local folders.
"""

import glob
import re
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, Self

import yaml

from trainer.core.errors import UserError
from trainer.core.files import read_text
from trainer.data import formats
from trainer.models import hub

SPEC = re.compile(r"(\w[\w.-]*/\w[\w.-]*)((?::[^:@/]+){0,2})(?:@([\w./-]+))?")
METADATA = ("dataset_infos.json", "dataset_info.json", "dataset_dict.json", "config.json", "state.json")
SPLIT_NAMES = {"train": ("train", "training"), "eval": ("test", "validation", "valid", "val", "eval", "dev")}
SHARD = re.compile(r"-(\d{5})-of-(\d{5})[^/]*$")

Splits = dict[str, list[str]]


def split_in_name(path: str) -> str | None:
    """Return the last split name in a relative path, so that `train_data/test.jsonl` counts as test data."""
    known = (*SPLIT_NAMES["train"], *SPLIT_NAMES["eval"])
    found = [word for word in re.findall(r"[a-z]+", path.lower()) if word in known]
    return found[-1] if found else None


@dataclass(frozen=True)
class Spec:
    """A hub data set as the user writes it: `OWNER/NAME:CONFIG:SPLIT@REVISION`. Only `OWNER/NAME` is required."""

    name: str
    words: tuple[str, ...]
    revision: str | None

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Return the spec, or None if `text` does not name a hub data set."""
        match = SPEC.fullmatch(text)
        # The path of a missing file, not a hub id.
        if not match or formats.kind(match[1]) or match[1].endswith(formats.UNREAD):
            return None
        return cls(match[1], tuple(match[2].split(":")[1:]), match[3])


@dataclass(frozen=True)
class Selection:
    """The files of one config and split of a hub data set."""

    repository: hub.Repository  # pinned to a commit
    config: str
    split: str
    files: list[str]

    @property
    def pinned(self) -> str:
        """The spec that selects exactly these files again."""
        return f"{self.repository.name}:{self.config}:{self.split}@{self.repository.revision}"

    def download(self, cache: hub.Cache) -> list[Path]:
        """Download the files into the hub's cache, and return their paths."""
        folder = cache.download(self.repository, [glob.escape(name) for name in self.files])
        shards = [match for name in self.files if (match := SHARD.search(name))]
        # A cache filled by an older client has no file listing, so only the shard numbers show that files are missing.
        if not all((folder / name).is_file() for name in self.files) or any(int(m[2]) > len(shards) for m in shards):
            raise cache.lacks(self.repository)
        return [folder / name for name in self.files]


def select(spec: Spec, split: str, cache: hub.Cache, trained_on: bool = False) -> Selection:
    """Choose the config, the split and the files. Only the data set's card and its file listing are read.

    `trained_on` says that `data.train` uses the same data set, whose only split must then not be used to evaluate.
    """
    key = f"data.{split}"
    folder = cache.download(hub.Repository(key, spec.name, spec.revision, "dataset"), ["README.md", ".gitattributes"])
    repository = hub.Repository(key, spec.name, folder.name, "dataset")
    configs, default = _configs(repository, folder, _listing(repository, folder, cache))

    words = list(spec.words)
    config = words.pop(0) if len(words) == 2 or (words and words[0] in configs) else default
    if config not in configs:
        problem = f"has no config `{config}`" if config else "has several configs"
        raise UserError(f"{repository}: {problem}; write {spec.name}:CONFIG:SPLIT with one of {_some(configs)}")
    found = configs[config]
    usual = [name for name in SPLIT_NAMES[split] if name in found]
    if not usual and len(found) == 1 and split == "eval" and not trained_on:  # for example, AIME has only `train`
        usual = list(found)
    chosen = next(iter(words + usual), None)
    if chosen not in found:
        problem = f"has no split `{chosen}`" if chosen else f"has no split that is meant for {key}"
        raise UserError(f"{repository}: {problem}; write {spec.name}:{config}:SPLIT with one of {_some(found)}")
    if not found[chosen]:
        raise UserError(f"{repository}: has no JSONL, JSON, CSV or Parquet file for `{chosen}`; convert the data first")
    return Selection(repository, config, chosen, found[chosen])


def _some(names: dict[str, Any]) -> str:
    return f"{', '.join(names):.300}"


def _listing(repository: hub.Repository, folder: Path, cache: hub.Cache) -> list[str]:
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        tree = get_cached_repo_tree(repository.name, repo_type="dataset", revision=folder.name, cache_dir=cache.folder)
        names = [file.path for file in tree]
    except errors.CachedRepoTreeNotFoundError:
        names = [str(path.relative_to(folder)) for path in folder.rglob("*")]
    visible = (name for name in names if "/." not in f"/{name}" and PurePath(name).name not in METADATA)
    return sorted(name for name in visible if formats.kind(name))


def _configs(repository: hub.Repository, folder: Path, names: list[str]) -> tuple[dict[str, Splits], str | None]:
    """Return the splits of each config, and the name of the default config."""
    header = re.match(r"\ufeff?\s*---\s*\n(.*?)\n---", read_text(folder / "README.md"), re.DOTALL)
    try:
        listed = ((header and yaml.safe_load(header[1])) or {}).get("configs") or [{}]
        configs = {str(entry.get("config_name", "default")): _splits(entry, names) for entry in listed}
        marked = [str(entry.get("config_name", "default")) for entry in listed if entry.get("default")]
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        raise UserError(
            f"{repository}: the `configs` section of its card is malformed; download the data, and give its files"
        ) from None
    usual = [name for name in ("default", "main") if name in configs]
    return configs, next(iter(marked + usual + (list(configs) if len(configs) == 1 else [])), None)


def _splits(config: dict[str, Any], names: list[str]) -> Splits:
    base = config.get("data_dir") or ""
    if not (given := config.get("data_files")):
        found: Splits = {}
        for name in _matching(names, base, "**"):
            shard = re.fullmatch(r"(?:.*/)?data/(\w+)" + SHARD.pattern, name)
            found.setdefault(shard[1] if shard else split_in_name(name.removeprefix(base)) or "", []).append(name)
        unnamed = found.pop("", [])
        return found or {"train": unnamed}
    if isinstance(given, list) and isinstance(given[0], dict):
        given = {entry["split"]: entry["path"] for entry in given}
    patterns = given if isinstance(given, dict) else {"train": given}
    return {str(split): _matching(names, base, paths) for split, paths in patterns.items()}


def _matching(names: list[str], base: str, patterns: str | list[str]) -> list[str]:
    wild = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    found: list[str] = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        parts = re.split(r"(\*\*/|\*\*|\*|\?|\[[\w-]+\])", str(PurePath(base, pattern)))
        regex = "".join(wild.get(part, part) if index % 2 else re.escape(part) for index, part in enumerate(parts))
        found += [name for name in names if re.fullmatch(regex, name)]
    return list(dict.fromkeys(found))
