"""GLM-4.5 to 4.7, and GLM-4.5-Air: DeepSeek-V3's experts, and grouped-query attention that rotates half of a head."""

from trainer.models import decoder, sigmoid_experts
from trainer.models.architecture import Architecture
from trainer.models.hub_config import HubConfig


def describe(config: HubConfig) -> Architecture:
    config = config.with_defaults(rms_norm_eps=1e-5, num_key_value_heads=8)
    attention = decoder.attention(
        config, rotated=0.5, qkv_bias=config.get("attention_bias", False), qk_norm=config.get("use_qk_norm", False)
    )
    if config["first_k_dense_replace"] >= config["num_hidden_layers"]:  # vLLM needs a layer with experts
        raise config.refuse("first_k_dense_replace", config["first_k_dense_replace"], "less than its number of layers")
    return sigmoid_experts.describe(
        config, attention, float32_router=True, least_predictors=1, vllm_fields={"head_dim": attention.head_size}
    )


ARCHITECTURES = {"Glm4MoeForCausalLM": describe}
