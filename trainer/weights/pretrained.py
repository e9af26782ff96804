"""A pretrained Hugging Face model on disk, which is read without conversion."""

from collections.abc import Sequence
from pathlib import Path

from trainer import models
from trainer.core.files import read_json
from trainer.prompts import tokenizer
from trainer.weights.reader import SafetensorsReader


class Pretrained:
    """A model's folder: its architecture, its stored tensors and its tokenizer."""

    further_stop_tokens: Sequence[int] = ()

    def __init__(self, folder: Path, source: str, key: str = "model.path", backend: str = "megatron") -> None:
        """`source` is the value of the setting `key`, by which the user named the model."""
        self.folder = folder
        self.setting = f"{key}={source}"
        self.architecture = models.describe(folder / "config.json", source, key, backend)
        if not self.architecture.mappings:
            from trainer.weights import skeleton

            self.architecture = skeleton.completed(self.architecture, folder, self.setting)
        self.stored = SafetensorsReader(folder, source, self.architecture, key)
        self.tokenizer = tokenizer.load(folder, self.setting)

    @property
    def stop_tokens(self) -> list[int]:
        """Return every token id that ends a response. Chat models often have several, listed in different files."""
        config, generation = (read_json(self.folder / name) for name in ("config.json", "generation_config.json"))
        listed = [each.get("eos_token_id") for each in (config, config.get("text_config") or {}, generation)]
        groups = [
            ids if isinstance(ids, list) else [ids]
            for ids in (*listed, self.tokenizer.eos_token_id, *self.further_stop_tokens)
        ]
        vocabulary = range(self.architecture.vocabulary)
        return sorted({token for ids in groups for token in ids if token is not None and token in vocabulary})

    def stop_also(self, tokens: Sequence[int]) -> None:
        """Add stop tokens. A chat template may end a turn with a token that a base model's files do not list."""
        self.further_stop_tokens = sorted(set(tokens).difference(self.stop_tokens))
