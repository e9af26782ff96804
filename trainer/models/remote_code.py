"""Stands in for the remote code of a published model, which is never run.

A family says which of transformers' own model types is the same as a published one, and how a tokenizer is converted.
"""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.core.errors import UserError
from trainer.core.files import read_json
from trainer.models import families, tiktoken

MODEL_TYPES: dict[str, str] = families.discover("MODEL_TYPES")
TOKENIZERS: dict[str, tiktoken.Tiktoken] = families.discover("TOKENIZERS")
CONFIG, TOKENIZER, TOKENIZER_CONFIG = "config.json", "tokenizer.json", "tokenizer_config.json"


def native_config(values: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a config.json with transformers' own model type, if a family knows one."""
    if (kind := MODEL_TYPES.get(str(values.get("model_type")))) is None:
        return values
    return _without_auto_map(values) | {"model_type": kind}


def tokenizer_files(folder: Path) -> dict[str, dict[str, Any]]:
    """Return, by name, the content of the files that replace a tokenizer's remote code, if a family knows that code."""
    settings = read_json(folder / TOKENIZER_CONFIG)
    classes = settings.get("auto_map") or {}
    named = classes.get("AutoTokenizer", ()) if isinstance(classes, dict) else classes
    # A class in another repository is named as OWNER/NAME--MODULE.CLASS.
    if not (known := next(filter(None, (TOKENIZERS.get(str(name).rpartition("--")[2]) for name in named)), None)):
        return {}
    files = {TOKENIZER_CONFIG: _without_auto_map(settings) | {"tokenizer_class": "PreTrainedTokenizerFast"}}
    if (folder / TOKENIZER).exists() and not (folder / tiktoken.FILE).exists():  # it has been converted already
        return files
    try:
        return files | {TOKENIZER: known.converted(folder, settings)}
    except (OSError, ValueError) as error:
        raise UserError(
            f"{folder / tiktoken.FILE}: the tokenizer's vocabulary cannot be read ({error}); fetch that file again"
        ) from None


@contextlib.contextmanager
def replaced(folder: Path, tokenizer: bool = True) -> Iterator[Path]:
    """Yield the model's folder, or else a temporary one like it whose config and `tokenizer` need no remote code."""
    files, config = tokenizer_files(folder) if tokenizer else {}, read_json(folder / CONFIG)
    if (native := native_config(config)) is not config:
        files[CONFIG] = native
    if not files:
        yield folder
        return
    left_out = {*files, tiktoken.FILE} if TOKENIZER in files else set(files)
    with tempfile.TemporaryDirectory() as temporary:
        for name, content in files.items():
            Path(temporary, name).write_text(json.dumps(content))
        for path in (path for path in folder.iterdir() if path.name not in left_out):
            Path(temporary, path.name).symlink_to(path.absolute())
        yield Path(temporary)


def _without_auto_map(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key != "auto_map"}
