"""Qwen3: Llama with a norm on each query and key head."""

from trainer.models import decoder
from trainer.models.architecture import Architecture
from trainer.models.hub_config import HubConfig


def describe(config: HubConfig) -> Architecture:
    config.require(attention_bias=False)
    return decoder.plain(config, decoder.attention(config, head_size=128, qk_norm=True))


ARCHITECTURES = {"Qwen3ForCausalLM": describe}
