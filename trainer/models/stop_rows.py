"""Finds a stop token that a model with a frozen output head can never learn to write.

A base model has never seen the special tokens of a chat template, so their rows of the head are all alike. Whatever
the layers below learn, those tokens then get equal logits.
"""

import math
import statistics
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

from trainer.config import Config
from trainer.models import hub

# How the name of the head ends. A model that stores none uses its embedding.
HEADS = ("lm_head.weight", "embed_out.weight", "embed_tokens.weight", "wte.weight", "word_embeddings.weight")
ITEMSIZES = {"F32": 4, "F16": 2, "BF16": 2}
NEARBY = 256  # unused tokens are adjacent, so only this many rows on each side and at the table's end are read
ALIKE = 0.05  # two rows are alike if their distance is at most this fraction of a typical row's length


def notices(config: Config, folder: Path, tokens: Mapping[int, str]) -> list[str]:
    """Return a notice for each of the `tokens`, given by id, that ends a turn and that the run cannot learn."""
    if not config.lora.rank or config.eval.only or not (head := _head(folder, config.model.path)):
        return []
    return [
        f"lora.rank={config.lora.rank}: the model cannot learn to end its turn. {text}, which ends it, has nearly the "
        f"same row of the output head as {alike} other token(s), as in a base model that was never trained on it. "
        f"LoRA does not train the head, so the token's probability stays below about 1/{alike + 1}. Remove lora.rank, "
        "start from a chat model, or set data.chat_template to a template that ends a turn with the model's EOS token"
        for token, text in tokens.items()
        if token < head.shape[0] and (alike := _count_alike(head, token))
    ]


def _head(folder: Path, source: str) -> hub.Stored | None:
    """Return the tensor that gives the logits, or None if it is quantised or has an unknown name."""
    stored = {name: each for file in hub.weight_files(folder, source) for name, each in hub.header(file).items()}
    names = (name for end in HEADS for name in sorted(stored, key=len) if name.endswith(end))
    head = stored.get(next(names, ""))
    return head if head and head.dtype in ITEMSIZES else None


def _count_alike(head: hub.Stored, token: int) -> int:
    rows, own = range(head.shape[0]), _row(head, token)
    typical = statistics.median(math.hypot(*_row(head, index)) for index in rows[:: len(rows) // 32 + 1])
    others = {*rows[max(token - NEARBY, 0) : token + NEARBY], *rows[-NEARBY:]} - {token}
    return sum(math.dist(own, _row(head, index)) <= ALIKE * typical for index in others)


def _row(head: hub.Stored, index: int) -> Sequence[float]:
    width = head.shape[1]
    size = width * ITEMSIZES[head.dtype]
    with head.path.open("rb") as file:
        file.seek(head.start + index * size)
        data = file.read(size)
    if head.dtype == "BF16":  # it is the upper half of a float32
        wide = bytearray(2 * size)
        wide[2::4], wide[3::4] = data[::2], data[1::2]
        data = bytes(wide)
    return struct.unpack(f"<{width}{'e' if head.dtype == 'F16' else 'f'}", data)
