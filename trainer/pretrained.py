"""A Hugging Face model on disk: read as it is."""

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoTokenizer

from trainer import models
from trainer.errors import UserError
from trainer.files import read_json
from trainer.stored import Stored


class Pretrained:
    further_stop_tokens: Sequence[int] = ()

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
        groups = [
            ids if isinstance(ids, list) else [ids]
            for ids in (*listed, self.tokenizer.eos_token_id, *self.further_stop_tokens)
        ]
        vocabulary = range(self.architecture.vocabulary)
        return sorted({token for ids in groups for token in ids if token is not None and token in vocabulary})

    def stop_also(self, tokens: Sequence[int]) -> None:
        """A chat template may end turns with a token that a base model's files do not list."""
        self.further_stop_tokens = sorted(set(tokens).difference(self.stop_tokens))
