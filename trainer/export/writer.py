"""Writes `hf/` and `adapter/`. Each rank writes some of the files, and holds one tensor at a time."""

import contextlib
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from trainer.config import Config
from trainer.core import files
from trainer.export import configs, peft, tokenizer
from trainer.export.files import Entry, TensorFile, shard
from trainer.models import positions
from trainer.models.adapters import describe, factors
from trainer.models.slices import TensorSlice
from trainer.models.weights import Weight
from trainer.weights.pretrained import Pretrained

SHARD_BYTES = 4 << 30


class Ranks(Protocol):
    """The ranks that write an export together."""

    rank: int
    size: int

    def barrier(self) -> None: ...


class Writer(ABC):
    """Writes a model or its adapters. A subclass says where the trained tensors come from."""

    def __init__(
        self, config: Config, base: Pretrained, dtype: torch.dtype, world: Ranks, heartbeat: Callable[[], None]
    ) -> None:
        self.config, self.base, self.dtype, self.world, self.heartbeat = config, base, dtype, world, heartbeat
        self._positions = positions.override(config, base.architecture)

    @abstractmethod
    def _stream(self, weights: Sequence[Weight], writer: Callable[[str], int]) -> Iterator[tuple[str, Tensor]]:
        """Yield each full tensor for whose name `writer` returns this rank."""

    def model(self, target: Path) -> None:
        """Write a folder like the base model's, with adapters merged and nothing quantised. Collective."""
        model, stored, dtype = self.base.architecture, self.base.stored, self.dtype
        places = {w.name: place for w in model.weights if (place := stored.stacked.get(model.published(w.name)))}
        names = {w.name: model.published(w.name) for w in model.weights} | {n: p.stack for n, p in places.items()}
        entries = {names[w.name]: Entry(w.shape, torch.float32 if w.float32 else dtype) for w in model.weights}
        entries |= {place.stack: Entry(place.stack_shape, dtype) for place in places.values()}
        entries |= {name: Entry(shape, kind or dtype) for name, (shape, kind) in stored.carried.items()}
        shards = shard(entries, SHARD_BYTES)
        writers = {name: n % self.world.size for n, part in enumerate(shards.values()) for name in part}
        with self._draft(target) as draft:
            own = [TensorFile(draft / file, shards[file]) for file in list(shards)[self.world.rank :: self.world.size]]
            file_of = {name: file for file in own for name in shards[file.path.name]}
            for name, tensor in self._stream(model.weights, lambda name: writers[names[name]]):
                if name in places:
                    file_of[names[name]].write_in_stack(places[name], tensor)
                else:
                    file_of[names[name]].write(names[name], tensor)
            for name in stored.carried.keys() & file_of.keys():
                shape = entries[name].shape
                file_of[name].write(name, stored.read(TensorSlice(name, (0,) * len(shape), shape)))
                self.heartbeat()
            for file in own:
                files.sync(file.path)
            if self.world.rank == 0:
                self._write_metadata(draft, shards)

    def adapter(self, target: Path) -> None:
        """Write the LoRA adapters as a PEFT folder. Collective."""
        model, adapters = self.base.architecture, describe(self.base.architecture, self.config.lora)
        weights = factors(adapters)
        names = {ours: theirs for adapter in adapters for ours, theirs in peft.names(model, adapter).items()}
        shapes = {names[w.name]: peft.folded(w.name, torch.empty(w.shape, device="meta")).shape for w in weights}
        with self._draft(target) as draft:
            if self.world.rank == 0:
                entries = {name: Entry(shape, self.dtype) for name, shape in shapes.items()}
                file = TensorFile(draft / "adapter_model.safetensors", entries)
            for name, tensor in self._stream(weights, lambda name: 0):
                file.write(names[name], peft.folded(name, tensor))
            if self.world.rank == 0:
                files.sync(file.path)
                files.write_json(draft / "adapter_config.json", peft.settings(self.config, model, adapters))
                self._write_tokenizer(draft)

    def _write_tokenizer(self, draft: Path) -> None:
        """Write the tokenizer, the chat template and the stop tokens with which the model was trained."""
        tokenizer.write(self.base, draft, self._positions)
        files.write_json(draft / "generation_config.json", configs.generation(self.base))

    def _write_metadata(self, draft: Path, shards: dict[str, dict[str, Entry]]) -> None:
        """Write the files beside the weights: the tokenizer, the configs and the index."""
        files.write_json(draft / "config.json", configs.model(self.base, self.dtype, self._positions))
        self._write_tokenizer(draft)
        if len(shards) > 1:
            total = sum(entry.nbytes for part in shards.values() for entry in part.values())
            weight_map = {name: file for file, part in shards.items() for name in part}
            files.write_json(
                draft / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": weight_map}
            )

    @contextlib.contextmanager
    def _draft(self, target: Path) -> Iterator[Path]:
        """Yield a temporary folder, which replaces `target` once every rank has finished."""
        draft, old = target.with_name(f".{target.name}.draft"), target.with_name(f".{target.name}.old")
        if self.world.rank == 0:
            for leftover in (draft, old):
                shutil.rmtree(leftover, ignore_errors=True)
            draft.mkdir()
        self.world.barrier()
        yield draft
        self.world.barrier()
        if self.world.rank == 0:
            if target.exists():
                target.rename(old)
            draft.rename(target)
            shutil.rmtree(old, ignore_errors=True)
