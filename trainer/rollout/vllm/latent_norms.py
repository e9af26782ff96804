"""Gives the two norms inside vLLM's latent attention the epsilon that they have in transformers and in the trainer.

vLLM uses the config's `rms_norm_eps` for them, which is ten times as large in GLM-4.7-Flash and in the later Kimi K2.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from trainer.models import Architecture


@contextlib.contextmanager
def as_in(model: Architecture) -> Iterator[None]:
    """Correct the model that vLLM builds inside the block. Afterwards is too late, because it is then compiled."""
    with contextlib.ExitStack() as stack:
        if latent := next((attention.latent for attention in model.attention if attention.latent), None):
            from vllm.model_executor.models.deepseek_v2 import DeepseekV2Attention, DeepseekV2MLAAttention

            for kind in (DeepseekV2Attention, DeepseekV2MLAAttention):
                stack.enter_context(mock.patch.object(kind, "__init__", _corrected(kind.__init__, latent.norm_epsilon)))
        yield


def _corrected(build: Callable[..., None], epsilon: float) -> Callable[..., None]:
    @functools.wraps(build)
    def corrected(attention: Any, *arguments: Any, **options: Any) -> None:
        build(attention, *arguments, **options)
        attention.q_a_layernorm.variance_epsilon = attention.kv_a_layernorm.variance_epsilon = epsilon

    return corrected
