"""Qwen3: Llama with a norm on each query and key head."""

from trainer.models import dense
from trainer.models.architecture import Architecture, HubConfig


def describe(config: HubConfig) -> Architecture:
    config.require(attention_bias=False)
    return dense.describe(config, head_size=128, qkv_bias=False, qk_norm=True)
