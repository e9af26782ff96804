"""Llama 2 and 3, and models of the same shape such as SmolLM2."""

from trainer.models import decoder
from trainer.models.architecture import Architecture
from trainer.models.hub_config import HubConfig


def describe(config: HubConfig) -> Architecture:
    config.require(attention_bias=False, mlp_bias=False)
    return decoder.plain(config, decoder.attention(config))


ARCHITECTURES = {"LlamaForCausalLM": describe}
