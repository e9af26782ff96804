"""Loads a model's tokenizer. Unlike the rest of this package, it imports transformers."""

from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoTokenizer

from trainer.core.errors import UserError
from trainer.models import remote_code


def load(folder: Path, setting: str) -> Any:
    """Return the tokenizer in `folder`. `setting` names the model in messages, as in `model.path=NAME`."""
    try:
        with remote_code.replaced(folder) as readable:
            return AutoTokenizer.from_pretrained(readable, trust_remote_code=False)  # or it would ask
    except StrictDataclassError as error:
        raise UserError(f"{setting}: transformers refuses its config.json ({error}); fix that file") from error
    except (OSError, ValueError) as error:
        raise UserError(f"{setting}: its tokenizer does not load ({error}); add the tokenizer's files") from error
