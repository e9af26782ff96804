"""Counts the floating-point operations of a forward pass. Only matrix products are counted."""

import re
from collections import Counter
from collections.abc import Iterable

from trainer.models.architecture import TOWER, Architecture

LOOKED_UP = re.compile("bias|embed_tokens")


class Flops:
    """The FLOPs of one model: per token, per target of the head, and per query-key pair in attention."""

    def __init__(self, model: Architecture) -> None:
        used = model.experts.top_k / model.experts.num_experts if model.experts else 0
        text = (weight for weight in model.weights if not weight.name.startswith(TOWER) and not weight.vocabulary)
        matrices = (weight for weight in text if len(weight.shape) > 1 and not LOOKED_UP.search(weight.name))
        self._token = 2 * sum(weight.region.size * (used if ".experts." in weight.name else 1) for weight in matrices)
        if state := model.recurrent:  # each token reads the state twice, and adds to it once
            layers = model.num_layers - len(model.attention)
            self._token += layers * 3 * 2 * state.value_heads * state.key_size * state.value_size
        self._target = 2 * model.vocabulary * model.hidden
        self._pair = Counter[int]()  # the FLOPs per query-key pair, by window size
        for layer in model.attention:
            value_size = layer.latent.value_size if layer.latent else layer.head_size
            self._pair[layer.window or 1 << 30] += 2 * layer.heads * (layer.head_size + value_size)

    def forward(self, segments: Iterable[tuple[int, int]], targets: int) -> float:
        """Return the FLOPs of one forward pass, in which the head runs on `targets` tokens.

        Each segment is a number of queries and a number of keys. The queries are the last tokens among the keys.
        """
        total = float(self._target * targets)
        for queries, keys in segments:
            total += self._token * queries
            total += sum(cost * (_pairs(keys, w) - _pairs(keys - queries, w)) for w, cost in self._pair.items())
        return total


def _pairs(tokens: int, window: int) -> int:
    """Return the number of query-key pairs in causal attention over a sequence, with a sliding window."""
    early = min(tokens, window)
    return early * (early + 1) // 2 + (tokens - early) * window
