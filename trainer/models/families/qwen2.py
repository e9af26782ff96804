"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from trainer.models import decoder
from trainer.models.architecture import Architecture
from trainer.models.hub_config import HubConfig


def describe(config: HubConfig) -> Architecture:
    return decoder.plain(config, decoder.attention(config, qkv_bias=True))


ARCHITECTURES = {"Qwen2ForCausalLM": describe}
