"""A character-level tokenizer, for the random models of `doctor` and `--tiny`."""

from pathlib import Path

from trainer.core import files

SPECIAL = ["<end>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
VOCABULARY = [*SPECIAL, *map(chr, range(10, 127))]
TEMPLATE = (
    "{% for m in messages %}{{ '=' + m.content + '<end>' if m.role == 'assistant' else m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}={% endif %}"
)


def write(folder: Path, template: str = TEMPLATE) -> None:
    """Write the tokenizer's files into a model's folder."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    vocabulary = {"type": "BPE", "vocab": {token: id for id, token in enumerate(VOCABULARY)}, "merges": []}
    added = [{"id": id, "content": token} | flags for id, token in enumerate(SPECIAL)]
    files.write_json(
        folder / "tokenizer.json", {"added_tokens": added, "decoder": {"type": "Fuse"}, "model": vocabulary}
    )
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIAL[0], "chat_template": template}
    files.write_json(folder / "tokenizer_config.json", settings)
