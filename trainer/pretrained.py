"""A Hugging Face model on disk: read as it is, and written back the same way."""

import shutil
from collections.abc import Iterable
from pathlib import Path

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors.torch import save_file
from transformers import AutoTokenizer

from trainer import models
from trainer.errors import UserError
from trainer.files import read_json, write_json
from trainer.stored import Stored

SHARD_BYTES = 4 << 30


class Pretrained:
    def __init__(self, folder: Path, source: str) -> None:
        self.folder = folder
        self.source = source
        self.architecture = models.describe(folder / "config.json", source)
        self.stored = Stored(folder, source, self.architecture)
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(folder)
        except StrictDataclassError as error:
            raise UserError(f"model.path={source}: transformers refuses its config.json ({error}); mend it") from error
        except (OSError, ValueError) as error:
            raise UserError(f"model.path={source}: its tokenizer does not load ({error}); add its files") from error

    @property
    def stop_tokens(self) -> list[int]:
        """Every id that ends an answer. Chat models often have several, listed in different files."""
        listed = [
            read_json(self.folder / name).get("eos_token_id") for name in ("config.json", "generation_config.json")
        ]
        groups = [ids if isinstance(ids, list) else [ids] for ids in (*listed, self.tokenizer.eos_token_id)]
        vocabulary = range(self.architecture.vocabulary)
        return sorted({token for ids in groups for token in ids if token is not None and token in vocabulary})

    def export(self, target: Path, tensors: Iterable[tuple[str, torch.Tensor]], dtype: torch.dtype) -> None:
        """Write a model like this one with other weights, holding one shard at a time. `target` appears whole."""
        draft, old = target.with_name(f".{target.name}.draft"), target.with_name(f".{target.name}.old")
        for leftover in (draft, old):
            shutil.rmtree(leftover, ignore_errors=True)
        draft.mkdir()
        self.tokenizer.save_pretrained(draft)
        config = read_json(self.folder / "config.json")
        config.pop("torch_dtype", None)
        write_json(draft / "config.json", config | {"dtype": str(dtype).removeprefix("torch.")})
        if (self.folder / "generation_config.json").exists():
            shutil.copyfile(self.folder / "generation_config.json", draft / "generation_config.json")
        _write_shards(draft, tensors)
        if target.exists():
            target.rename(old)
        draft.rename(target)
        shutil.rmtree(old, ignore_errors=True)


def _write_shards(folder: Path, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    shards: list[list[str]] = []
    pending: dict[str, torch.Tensor] = {}
    held = total = 0

    def flush() -> None:
        save_file(pending, folder / str(len(shards)), {"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and held + tensor.nbytes > SHARD_BYTES:
            flush()
            held = 0
        pending[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        held, total = held + tensor.nbytes, total + tensor.nbytes
    flush()

    places: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = "model.safetensors" if len(shards) == 1 else f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        shutil.copymode(folder / "config.json", (folder / str(number)).rename(folder / file))
        places |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        write_json(folder / "model.safetensors.index.json", index)
