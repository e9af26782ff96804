"""Building blocks for families with DeepSeek-V3's MLPs: a few dense layers, and then routed and shared experts.

The router's scores are sigmoids, and a fixed bias steers its choice. Multi-token prediction is not run.
"""

from collections.abc import Iterator
from typing import Any

from trainer.models import decoder, latent_attention
from trainer.models.architecture import Architecture, Attention, DenseMlp, Experts, Layer
from trainer.models.hub_config import HubConfig
from trainer.models.weights import ParamMapping


def describe(
    config: HubConfig, attention: Attention, *, float32_router: bool = False, least_predictors: int = 0, **traits: Any
) -> Architecture:
    """Return the architecture of such a model with this attention.

    A checkpoint may store `least_predictors` prediction layers even if its config has fewer. `traits` are further
    fields of `Architecture`.
    """
    config.require(hidden_act="silu", moe_layer_freq=1, topk_method="noaux_tc", scoring_func="sigmoid")
    experts, dense = _experts(config, float32_router), DenseMlp(config["intermediate_size"])
    num_layers, dense_layers = config["num_hidden_layers"], config["first_k_dense_replace"]
    layers = [Layer(attention, dense if index < dense_layers else experts) for index in range(num_layers)]

    def layer_mappings(layer: decoder.LayerMapper) -> Iterator[ParamMapping]:
        yield from layer.norms()
        yield from latent_attention.mappings(layer) if attention.latent else layer.grouped_attention()
        yield from layer.mlp()
        if layer.index < dense_layers:
            return
        bias = layer.weight("mlp.gate.e_score_correction_bias", experts.num_experts, float32=True)
        yield layer.mapping("mlp.router.choice_bias", bias)
        if experts.shared_ffn_hidden_size:
            yield from layer.dense_mlp("mlp.shared_experts", experts.shared_ffn_hidden_size)

    count = max(config.get("num_nextn_predict_layers", 0), least_predictors)
    predictors = tuple(f"model.layers.{num_layers + extra}." for extra in range(count))
    return decoder.describe(config, layers, layer_mappings, carried=predictors, **traits)


def _experts(config: HubConfig, float32_router: bool) -> Experts:
    return Experts(
        num_experts=config["n_routed_experts"],
        top_k=config["num_experts_per_tok"],
        ffn_hidden_size=config["moe_intermediate_size"],
        shared_ffn_hidden_size=config["moe_intermediate_size"] * config["n_shared_experts"],
        scoring="sigmoid",
        normalised=config.get("norm_topk_prob", True),
        scale=config["routed_scaling_factor"],
        groups=config["n_group"],
        top_k_groups=config["topk_group"],
        float32_router=float32_router,
    )
