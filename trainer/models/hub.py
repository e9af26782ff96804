"""Finds a model's files, in a folder or on the Hugging Face hub."""

import contextlib
import errno
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from trainer.config import Model
from trainer.core.errors import UserError
from trainer.core.files import read_json

FILES = ["*.json", "model*.safetensors", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
TOKENIZER_FILES = ["config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json", "chat_template.*"]
TOKENIZER_FILES += ["vocab.json", "merges.txt", "tiktoken.model"]
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
# The errors of flock on file systems without it. 524 is the kernel's ENOTSUPP, which Cray's DVS lets through.
NO_LOCKS = (errno.ENOLCK, errno.EOPNOTSUPP, 524)


@dataclass(frozen=True)
class Repository:
    """A model or a data set on the hub."""

    key: str  # the setting that names it
    name: str
    revision: str | None
    kind: Literal["model", "dataset"] = "model"

    def __str__(self) -> str:
        return f"{self.key}={self.name}"


class NotCachedError(UserError):
    """Files are missing from the cache, and downloading them is not allowed."""

    def __init__(self, repository: Repository, problem: str) -> None:
        super().__init__(f"{repository}: {problem}")
        self.repository = repository


@dataclass(frozen=True)
class Cache:
    """A Hugging Face cache folder, and how to download into it."""

    folder: str | None = None  # by default, where this process's HF_HOME says
    only: bool = False  # download nothing
    remedy: str = "run `python -m launcher fetch` with the same arguments on a node that reaches the hub"
    progress: bool = False
    on_progress: Callable[[], None] | None = None  # called, from any thread, as bytes arrive
    token: str | None = field(default=None, repr=False)  # by default, this process's own

    def download(self, repository: Repository, patterns: Sequence[str]) -> Path:
        """Download the files that match `patterns`, and return their snapshot: a folder named after the commit.

        A commit that is already in the cache needs no network.
        """
        from huggingface_hub import constants, errors

        at = f" at revision {repository.revision}" if repository.revision else ""
        try:
            try:
                return self._snapshot(repository, patterns)
            except OSError as error:
                if error.errno not in NO_LOCKS:
                    raise
            with _without_locks():
                return self._snapshot(repository, patterns)
        except (errors.HfHubHTTPError, errors.HFValidationError, errors.LocalEntryNotFoundError) as error:
            if self.only:
                raise self.lacks(repository) from None
            if isinstance(error, errors.GatedRepoError):
                raise self.denied(repository) from None
            raise UserError(
                f"{repository}: is not a local folder, and cannot be fetched from the hub{at} "
                f"({type(error).__name__}); check the name, the network and `hf auth login`, or {self.remedy}"
            ) from None
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EROFS):
                raise
            raise UserError(
                f"{repository}: cannot be downloaded into {self.folder or constants.HF_HUB_CACHE} ({error}); "
                f"set cluster.env.HF_HOME to a folder that can be written, or {self.remedy}"
            ) from None

    def _snapshot(self, repository: Repository, patterns: Sequence[str]) -> Path:
        from huggingface_hub import snapshot_download, utils

        on_progress = self.on_progress

        class ReportingBar(utils.tqdm):
            def update(self, n: float | None = 1) -> Any:
                if n and on_progress:
                    on_progress()
                return super().update(n)

        with contextlib.nullcontext() if self.progress else utils.disable_progress_bars():
            return Path(
                snapshot_download(
                    repository.name,
                    repo_type=repository.kind,
                    revision=repository.revision,
                    cache_dir=self.folder,
                    allow_patterns=list(patterns),
                    local_files_only=self.only,
                    token=self.token,
                    tqdm_class=ReportingBar,
                )
            )

    def denied(self, repository: Repository) -> UserError:
        """Return the error for a repository whose files the hub does not give to this user."""
        from huggingface_hub import get_token

        if self.token or get_token():
            return UserError(
                f"{repository}: the hub refuses your token for its files; accept the terms on the repository's page, "
                "and check that the token is valid and may read gated repositories"
            )
        return UserError(
            f"{repository}: is gated or private, and no token was found; run `hf auth login` or export HF_TOKEN, "
            "then submit or resume"
        )

    def lacks(self, repository: Repository) -> NotCachedError:
        """Return the error for a repository of which some files are not in the cache."""
        from huggingface_hub import constants

        folder = self.folder or constants.HF_HUB_CACHE
        return NotCachedError(repository, f"is not fully cached in {folder}; {self.remedy}")


DEFAULT = Cache()


@contextlib.contextmanager
def _without_locks() -> Iterator[None]:
    """Make the hub's client download without its file locks, for which it has no option.

    The locks only save a second download: each process writes a temporary file of its own, and then renames it.
    """
    from unittest import mock

    with mock.patch("huggingface_hub.file_download.WeakFileLock", contextlib.nullcontext):
        yield


def looks_like_id(path: str) -> bool:
    """Return whether `path` has the form of a hub id, `ORG/NAME`.

    Local folders are made absolute when the settings are read, so after that only a hub id has this form.
    """
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path))


def fetch(model: Model, key: str = "model.path", cache: Cache = DEFAULT, patterns: Sequence[str] = FILES) -> Path:
    """Return the model's folder, after downloading the model if it is a hub id."""
    if not looks_like_id(model.path):
        return Path(model.path)
    return cache.download(Repository(key, model.path, model.revision), patterns)


def weight_files(folder: Path, source: str, key: str = "model.path") -> list[Path]:
    """Return the model's safetensors files, and check that they all exist."""
    index = read_json(folder / INDEX)
    files = [folder / name for name in sorted(set(index.get("weight_map", {"": WEIGHTS}).values()))]
    for file in files:
        if not file.is_file():
            remedy = "give a folder with the weights as safetensors"
            if looks_like_id(source):  # if the hub fails, its client returns whatever the cache has
                remedy = f"check that the hub can be reached and has that revision, or {remedy}"
            raise UserError(f"{key}={source}: has no {file.name}; {remedy}")
    return files


def ignored_files(folder: Path, setting: str) -> list[str]:
    """Return a notice for each file that would make transformers load another model than the one that is trained."""
    notices = []
    if (folder / "adapter_config.json").exists():
        notices.append(
            f"{setting}: has an adapter_config.json, but only the weights without that adapter are used; "
            "to start from the adapted model, merge it first with PEFT's `merge_and_unload`"
        )
    if (folder / WEIGHTS).exists() and WEIGHTS not in read_json(folder / INDEX).get(
        "weight_map", {"": WEIGHTS}
    ).values():
        notices.append(
            f"{setting}: has both {WEIGHTS} and the files of {INDEX}. Those files are used, as in vLLM, whereas "
            f"transformers loads {WEIGHTS}; remove whichever is stale"
        )
    return notices


@dataclass(frozen=True, slots=True)
class Stored:
    """Where a tensor is in a safetensors file."""

    path: Path
    start: int
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it


def header(path: Path) -> dict[str, Stored]:
    """Return the tensors of a safetensors file, by name. Raise ValueError if it has no header."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        entries = dict(json.loads(file.read(min(size, MAX_HEADER_BYTES))))
    entries.pop("__metadata__", None)
    return {
        name: Stored(path, 8 + size + entry["data_offsets"][0], tuple(entry["shape"]), entry["dtype"])
        for name, entry in entries.items()
    }
