"""`python -m trainer.export CONFIG CHECKPOINT TARGET [--adapter-only]` exports a checkpoint.

It runs in one process without a GPU, and holds one tensor in memory at a time.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from trainer import settings
from trainer.checkpoints import contents, shards
from trainer.checkpoints.trained import CheckpointWeights
from trainer.config import Config
from trainer.core.errors import FatalError, StorageError
from trainer.export.writer import Writer
from trainer.models import hub
from trainer.models.weights import Weight
from trainer.prompts.chat import Chat
from trainer.records import catalog
from trainer.records.inputs import Inputs
from trainer.weights.pretrained import Pretrained


class SingleRank:
    """A group of one rank."""

    rank, size = 0, 1

    def barrier(self) -> None:
        pass


class FromCheckpoint(Writer):
    """A writer that reads the trained weights from a checkpoint's files."""

    def __init__(self, config: Config, checkpoint: Path, heartbeat: Callable[[], None] = lambda: None) -> None:
        try:
            manifest, index = catalog.verified(checkpoint)
        except catalog.DamagedError as error:
            raise StorageError(f"checkpoint {checkpoint.name} is damaged: {error}; choose another step") from None
        dtype, trained = getattr(torch, manifest["dtype"]), functools.partial(contents.trained_weights, [checkpoint])
        images = manifest["settings"].get("model.vision") == "always"  # a run under torchrun records it only here
        base = Pretrained(
            hub.fetch(config.model), config.model.path, "model.path", config.train.backend, trained, images
        )
        base.stop_also(Chat(base.tokenizer, config.data).stop_tokens)
        super().__init__(config, base, dtype, SingleRank(), heartbeat)
        self._trained = CheckpointWeights(config, base, shards.Reader(checkpoint, index), dtype)

    def _stream(self, weights: Sequence[Weight], writer: Callable[[str], int]) -> Iterator[tuple[str, torch.Tensor]]:
        return ((weight.name, self._trained.read(weight.region)) for weight in weights)


def main(
    config_file: Path,
    checkpoint: Path,
    target: Path,
    heartbeat: Callable[[], None] = lambda: None,
    *,
    adapter_only: bool = False,
) -> None:
    config, _ = settings.load(config_file)
    writer = FromCheckpoint(Inputs(config_file.parent).with_template(config), checkpoint, heartbeat)
    if adapter_only:
        writer.adapter(target)
        return
    writer.model(target)
    if config.lora.rank:
        writer.adapter(target / "adapter")


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), adapter_only=sys.argv[4:] == ["--adapter-only"])
    except (FatalError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
