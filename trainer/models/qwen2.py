"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from trainer.models import dense
from trainer.models.architecture import Architecture, HubConfig


def describe(config: HubConfig) -> Architecture:
    return dense.describe(config, qkv_bias=True, qk_norm=False)
