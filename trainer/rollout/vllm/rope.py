"""Makes vLLM's tables of YaRN angles as long as the longest sequence.

vLLM computes them for `factor * original_max_position_embeddings` positions, yet it accepts sequences as long as
`max_position_embeddings`, and then reads past the table's end. transformers and the trainer compute the angles of any
position. No option lengthens the table, because both of its factors also set the frequencies.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from vllm.model_executor.layers.rotary_embedding import DeepseekScalingRotaryEmbedding, YaRNScalingRotaryEmbedding


@contextlib.contextmanager
def covering(positions: int) -> Iterator[None]:
    """Give a model that vLLM builds inside the block angles for at least this many positions."""
    with contextlib.ExitStack() as stack:
        for kind in (YaRNScalingRotaryEmbedding, DeepseekScalingRotaryEmbedding):
            method = functools.partialmethod(_table, kind._compute_cos_sin_cache, positions)
            stack.enter_context(mock.patch.object(kind, "_compute_cos_sin_cache", method))
        yield


def _table(rope: Any, original: Callable[[Any], Tensor], positions: int) -> Tensor:
    table = original(rope)
    further = torch.arange(len(table), max(positions, len(table)), dtype=torch.float32, device=table.device)
    angles = torch.outer(further, rope._compute_inv_freq(rope.scaling_factor))
    return torch.cat([table, rope.mscale * torch.cat([angles.cos(), angles.sin()], -1)])
