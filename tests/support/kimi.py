"""Lays out a tiny model as Kimi K2 is published: with a type and a tokenizer that only its remote code defines."""

import base64
import json
from pathlib import Path

from tests.support import families, tiny

TEXT = "The answer's 42, isn't it?  你好，世界。 HTTPServer naïve\n\n  12345 + 678 = ...\n"  # noqa: RUF001
# Every piece of up to three bytes of the text is a token, so that many merges compete with each other.
_PIECES = [TEXT.encode()[start : start + size] for size in (2, 3) for start in range(len(TEXT.encode()) - size + 1)]
RANKS = {token: rank for rank, token in enumerate(dict.fromkeys([*(bytes([byte]) for byte in range(256)), *_PIECES]))}
VOCABULARY = len(RANKS) + 256
_FORMAT = families.FAMILIES["kimi-k2"]
_SPECIAL = ["[BOS]", "[EOS]", *_FORMAT.special.split()]
# As published, the ids have gaps, and the tokens of calls are not special.
CONTROL = {token: len(RANKS) + 2 * number for number, token in enumerate(_SPECIAL + _FORMAT.added.split())}
CONTROL |= {"[UNK]": VOCABULARY - 2, "[PAD]": VOCABULARY - 1}
NEVER_RUN = "raise SystemExit('remote code was run')\n"


def write_tokenizer(folder):
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in RANKS.items())
    Path(folder, "tiktoken.model").write_bytes(b"".join(lines))
    Path(folder, "tokenizer.json").unlink(missing_ok=True)
    Path(folder, "tokenization_kimi.py").write_text(NEVER_RUN)
    Path(folder, "chat_template.jinja").write_text(families.OWN["kimi_k2"])
    flags = dict.fromkeys(("lstrip", "normalized", "rstrip", "single_word"), False)
    settings = {
        "added_tokens_decoder": {
            id: flags | {"content": token, "special": token not in _FORMAT.added} for token, id in CONTROL.items()
        },
        "additional_special_tokens": _FORMAT.special.split(),
        **{f"{name}_token": f"[{name.upper()}]" for name in ("bos", "eos", "unk", "pad")},
        "clean_up_tokenization_spaces": False,
        "extra_special_tokens": {},
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
    }
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))


def publish(folder):
    """Rewrite a `kimi_k2` with VOCABULARY tokens, and return what each of its quantised tensors stands for."""
    write_tokenizer(folder)
    Path(folder, "configuration_deepseek.py").write_text(NEVER_RUN)
    Path(folder, "generation_config.json").write_text(json.dumps({"eos_token_id": CONTROL["<|im_end|>"]}))
    ids = {"bos_token_id": CONTROL["[BOS]"], "eos_token_id": CONTROL["[EOS]"]}
    tiny.edit(folder, model_type="kimi_k2", auto_map={"AutoConfig": "configuration_deepseek.DeepseekV3Config"}, **ids)
    return tiny.quantize(folder, "fp8")
