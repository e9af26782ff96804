"""GLM-4.7-Flash: DeepSeek-V3's design in a smaller size."""

from trainer.models import latent_attention, sigmoid_experts
from trainer.models.architecture import Architecture
from trainer.models.hub_config import HubConfig


def describe(config: HubConfig) -> Architecture:
    config = config.with_defaults(rms_norm_eps=1e-5, num_nextn_predict_layers=1)
    # transformers finds the dense layers in `mlp_layer_types`, and vLLM in `first_k_dense_replace`.
    layers = config["num_hidden_layers"]
    kinds = config.get("mlp_layer_types", ["dense"] + ["sparse"] * (layers - 1))
    dense = kinds.count("dense")
    if kinds != ["dense"] * dense + ["sparse"] * (layers - dense):
        raise config.refuse("mlp_layer_types", kinds, f"dense and then sparse, for its {layers} layers")
    config.require(first_k_dense_replace=dense)
    config = config.with_defaults(first_k_dense_replace=dense)
    return sigmoid_experts.describe(config, latent_attention.describe(config), fsdp_tp=False)


ARCHITECTURES = {"Glm4MoeLiteForCausalLM": describe}
