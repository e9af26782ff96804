"""Finds a model's files, in a folder or on the Hugging Face hub."""

import re
from pathlib import Path

from trainer.config import Model
from trainer.errors import UserError
from trainer.files import read_json

FILES = ["*.json", "model*.safetensors", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


def looks_like_id(path: str) -> bool:
    """Folders are made absolute when settings are read, so only a hub id still has this form afterwards."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path))


def fetch(model: Model) -> Path:
    """The model's folder, downloaded if need be. A pinned revision that is in the cache needs no network."""
    if not looks_like_id(model.path):
        return Path(model.path)
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(model.path, revision=model.revision, allow_patterns=FILES))
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.LocalEntryNotFoundError) as error:
        raise UserError(
            f"model.path={model.path}: this node cannot fetch it ({type(error).__name__}); run "
            f"`hf download {model.path}` on a node that can, with the same HF_HOME"
        ) from error


def weight_files(folder: Path, source: str) -> list[Path]:
    index = read_json(folder / "model.safetensors.index.json")
    files = [folder / name for name in sorted(set(index.get("weight_map", {"": "model.safetensors"}).values()))]
    for file in files:
        if not file.is_file():
            raise UserError(f"model.path={source}: has no {file.name}; give a folder with the weights as safetensors")
    return files
