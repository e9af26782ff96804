"""Turns a vocabulary in tiktoken's format into the content of a tokenizer.json that gives the same tokens."""

import base64
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FILE = "tiktoken.model"
# A byte-level vocabulary spells each byte as a visible character: itself if it is one, and otherwise one from 256 on.
_HIDDEN_BYTES = [*range(33), *range(127, 161), 173]
_VISIBLE = {byte: 256 + number for number, byte in enumerate(_HIDDEN_BYTES)}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


@dataclass(frozen=True)
class Tiktoken:
    """What a tokenizer's remote code adds to the files of its vocabulary."""

    pattern: str  # a regular expression for the pieces of text that are encoded separately
    reserved: int  # the number of control tokens, whose ids follow those of the vocabulary

    def converted(self, folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
        """Return the tokenizer.json for the vocabulary in `folder`. `settings` is its tokenizer_config.json."""
        lines = (line.split() for line in (folder / FILE).read_bytes().splitlines() if line)
        ranks = {base64.b64decode(token).decode("latin-1").translate(_VISIBLE): int(rank) for token, rank in lines}
        split = {"type": "Split", "pattern": {"Regex": self.pattern}, "behavior": "Isolated", "invert": False}
        return {
            "version": "1.0",
            "added_tokens": self._control_tokens(len(ranks), settings.get("added_tokens_decoder", {})),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, _BYTE_LEVEL]},
            "decoder": _BYTE_LEVEL,
            "model": {"type": "BPE", "vocab": ranks, "merges": _merges(ranks), "ignore_merges": True},
        }

    def _control_tokens(self, first: int, named: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
        return [
            {"id": id, "content": f"<|reserved_token_{id}|>"} | flags | named.get(str(id), {})
            for id in range(first, first + self.reserved)
        ]


def _merges(ranks: dict[str, int]) -> list[tuple[str, str]]:
    """Return every way to join two tokens into a third. tiktoken prefers the one whose result has the lowest rank."""
    pairs = ((token[:cut], token[cut:]) for token in ranks for cut in range(1, len(token)) if token[:cut] in ranks)
    joinable = (pair for pair in pairs if pair[1] in ranks)
    return sorted(joinable, key=lambda pair: (ranks[pair[0] + pair[1]], ranks[pair[0]]))
