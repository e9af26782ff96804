"""GLM-4.7-Flash: DeepSeek-V3's design in a smaller size."""

from trainer.models import latent_attention, sigmoid_experts
from trainer.models.architecture import Architecture
from trainer.models.hub_config import HubConfig


def describe(config: HubConfig) -> Architecture:
    config = config.with_defaults(rms_norm_eps=1e-5)
    config.require(head_dim=config["qk_rope_head_dim"])  # transformers takes the two names for one field
    # transformers finds the dense layers in `mlp_layer_types`, and vLLM in `first_k_dense_replace`.
    layers = config["num_hidden_layers"]
    kinds = config.get("mlp_layer_types", ["dense"] + ["sparse"] * (layers - 1))
    dense = kinds.count("dense")
    if dense >= layers or kinds != ["dense"] * dense + ["sparse"] * (layers - dense):
        raise config.refuse("mlp_layer_types", kinds, f"dense and then sparse, for its {layers} layers")
    fields = {"first_k_dense_replace": dense}
    config.require(**fields)
    config, attention = config.with_defaults(**fields), latent_attention.describe(config)
    return sigmoid_experts.describe(
        config, attention, float32_router=True, least_predictors=1, fsdp_tp=False, vllm_fields=fields
    )


ARCHITECTURES = {"Glm4MoeLiteForCausalLM": describe}
