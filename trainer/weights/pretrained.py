"""A pretrained Hugging Face model on disk, which is read without conversion."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from trainer import models
from trainer.config import Config
from trainer.core.files import read_json
from trainer.models import Architecture, hub, stop_rows
from trainer.prompts import tokenizer
from trainer.weights import reader


class Pretrained:
    """A model's folder: its architecture, its stored tensors and its tokenizer."""

    _turn_ends: Sequence[int] = ()

    def __init__(
        self,
        folder: Path,
        source: str,
        key: str = "model.path",
        backend: str = "megatron",
        trained: Callable[[], Collection[str]] = set,
        images: bool = False,
    ) -> None:
        """`source` is the value of the setting `key`, by which the user named the model.

        `trained` returns the names of the weights in the checkpoint that the run continues from. With `images`, the
        model includes an optional vision tower.
        """
        self.folder = folder
        self.setting = f"{key}={source}"
        self._notices = hub.ignored_files(folder, self.setting)
        described = models.describe(folder / "config.json", source, key, backend, images)
        self.architecture = self._completed(described)
        if self.architecture.tied and self._stores_another_head(source, key, trained):
            self.architecture = described.untied() if described.has_family else self._completed(described, tied=False)
        self.stored = reader.SafetensorsReader(folder, source, self.architecture, key)
        self.tokenizer = tokenizer.load(folder, self.setting)

    @property
    def stop_tokens(self) -> list[int]:
        """Return every token id that ends a response. Chat models often have several, listed in different files."""
        config, generation = (read_json(self.folder / name) for name in ("config.json", "generation_config.json"))
        listed = [each.get("eos_token_id") for each in (config, config.get("text_config") or {}, generation)]
        groups = [
            ids if isinstance(ids, list) else [ids] for ids in (*listed, self.tokenizer.eos_token_id, *self._turn_ends)
        ]
        vocabulary = range(self.architecture.vocabulary)
        return sorted({token for ids in groups for token in ids if token is not None and token in vocabulary})

    def stop_also(self, tokens: Sequence[int]) -> None:
        """Add the tokens with which the chat template ends a turn. A base model's files may not list them."""
        self._turn_ends = tokens

    def notices(self, config: Config) -> list[str]:
        """Return what the user should know about training this model. Call it after `stop_also`."""
        tokens = {token: self.tokenizer.convert_ids_to_tokens(token) for token in self._turn_ends}
        return self._notices + stop_rows.notices(config, self.folder, tokens)

    def _completed(self, described: Architecture, tied: bool | None = None) -> Architecture:
        if described.has_family:
            return described
        from trainer.weights import skeleton

        return skeleton.completed(described, self.folder, self.setting, tied)

    def _stores_another_head(self, source: str, key: str, trained: Callable[[], Collection[str]]) -> bool:
        """Return whether a model that config.json calls tied has a head of its own, and add a notice if it does.

        As in transformers and vLLM, a stored head counts if it differs from the embedding.
        """
        model, stored = self.architecture, reader.headers(self.folder, source, key)
        embedding, head = (stored.get(model.published(name)) for name in (model.embedding, model.head))
        if not (embedding and head) or head.equals(embedding):
            return False
        found = f"{self.setting}: has tie_word_embeddings=true, but stores a different {model.head}"
        names = trained()
        if model.embedding in names and model.head not in names:
            self._notices.append(
                f"{found}. The checkpoint was trained without that head, so they stay tied; a new run would use it"
            )
            return False
        self._notices.append(f"{found}. As in transformers and vLLM, the stored head is used and they are not tied")
        return True
