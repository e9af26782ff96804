"""GLM-4.5 to 4.7, and GLM-4.5-Air: DeepSeek-V3's experts, and grouped-query attention that rotates half of a head."""

from trainer.models import decoder, sigmoid_experts
from trainer.models.architecture import Architecture
from trainer.models.hub_config import HubConfig


def describe(config: HubConfig) -> Architecture:
    config = config.with_defaults(rms_norm_eps=1e-5, num_key_value_heads=8, num_nextn_predict_layers=1)
    attention = decoder.attention(
        config, rotated=0.5, qkv_bias=config.get("attention_bias", False), qk_norm=config.get("use_qk_norm", False)
    )
    return sigmoid_experts.describe(config, attention)


ARCHITECTURES = {"Glm4MoeForCausalLM": describe}
