"""Llama 2 and 3, and models of the same shape such as SmolLM2."""

from trainer.models import dense
from trainer.models.architecture import Architecture, HubConfig


def describe(config: HubConfig) -> Architecture:
    config.require(attention_bias=False, mlp_bias=False)
    return dense.describe(config, qkv_bias=False, qk_norm=False)
