"""DeepSeek-V3: latent attention, group-limited routing and shared experts."""

from trainer.models import latent_attention, sigmoid_experts
from trainer.models.architecture import Architecture
from trainer.models.hub_config import HubConfig


def describe(config: HubConfig) -> Architecture:
    return sigmoid_experts.describe(config, latent_attention.describe(config), fsdp_tp=False)


ARCHITECTURES = {"DeepseekV3ForCausalLM": describe}
