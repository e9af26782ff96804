"""Writes an export's tokenizer and processor files, so that transformers 4 and 5 both load them."""

import shutil
from pathlib import Path
from typing import Any

from trainer.core import files
from trainer.data import template
from trainer.models import hub, remote_code
from trainer.weights.pretrained import Pretrained

COPIED = [*hub.TOKENIZER_FILES, "*processor_config.json", "tekken.json", "*.model", "*.tiktoken"]
# The classes that exist only in transformers 5, and their names in both versions.
CLASSES = {"TokenizersBackend": "PreTrainedTokenizerFast"}


def write(base: Pretrained, folder: Path, positions: int | None) -> None:
    """Write the base model's tokenizer with the run's chat template, for a context of `positions` if that is given.

    The base model's own files are copied, because saving a tokenizer drops fields and files that others still read.
    """
    tokenizer = base.tokenizer
    tokenizer.save_pretrained(folder)  # for the chat template, and for any file that the base model lacks
    own = tokenizer.chat_template
    replaced = isinstance(own, str) and own != template.of_folder(base.folder)
    left_out = {"config.json", "chat_template.jinja", *["chat_template.json"] * replaced}
    with remote_code.replaced(base.folder) as source:
        remote = any("auto_map" in files.read_json(source / name) for name in ("config.json", "tokenizer_config.json"))
        for file in (file for pattern in COPIED + ["*.py"] * remote for file in source.glob(pattern)):
            if file.is_file() and file.name not in left_out:
                shutil.copyfile(file, folder / file.name)
    settings = _for_both_versions(files.read_json(folder / "tokenizer_config.json"), tokenizer)
    if replaced and "chat_template" in settings:
        settings["chat_template"] = own
    if positions and (settings.get("model_max_length") or positions) < positions:
        settings["model_max_length"] = positions
    files.write_json(folder / "tokenizer_config.json", settings)


def _for_both_versions(settings: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    """Return a tokenizer_config.json without what only transformers 5 understands, if that version wrote it."""
    if settings.get("tokenizer_class") in CLASSES:
        settings["tokenizer_class"] = CLASSES[settings["tokenizer_class"]]
        settings.setdefault("model_input_names", tokenizer.model_input_names)
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if named := settings.pop("model_specific_special_tokens", None):
        settings["extra_special_tokens"] = named
    if "backend" in settings:  # transformers 5 has left these two to tokenizer.json, which 4 overrides by its defaults
        bare, full = (tokenizer.encode("a", add_special_tokens=special) for special in (False, True))
        settings["add_bos_token"] = full[:1] != bare[:1] and full[0] == tokenizer.bos_token_id
        settings["add_eos_token"] = full[-1:] != bare[-1:] and full[-1] == tokenizer.eos_token_id
    return settings
