"""Kimi K2: DeepSeek-V3 in another size, but with a model type and a tokenizer that only its remote code defines."""

from trainer.models.tiktoken import Tiktoken

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_WORD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PIECES = (
    r"[\p{Han}]+",
    f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)

MODEL_TYPES = {"kimi_k2": "deepseek_v3"}  # its config.json already names DeepSeek-V3's architecture
TOKENIZERS = {"tokenization_kimi.TikTokenTokenizer": Tiktoken("|".join(PIECES), reserved=256)}
