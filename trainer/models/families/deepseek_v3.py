"""DeepSeek-V3: latent attention, group-limited routing and shared experts. Multi-token prediction is not run."""

from collections.abc import Iterator
from dataclasses import replace

from trainer.models import decoder
from trainer.models.architecture import Architecture, Attention, DenseMlp, Experts, Latent, Layer
from trainer.models.hub_config import HubConfig, yarn_gain
from trainer.models.weights import ParamMapping


def describe(config: HubConfig) -> Architecture:
    config.require(hidden_act="silu", attention_bias=False, moe_layer_freq=1, rope_interleave=True)
    config.require(topk_method="noaux_tc", scoring_func="sigmoid", rms_norm_eps=1e-6)
    latent = Latent(config["q_lora_rank"], config["kv_lora_rank"], config["v_head_dim"])
    attention, num_layers = _attention(config, latent), config["num_hidden_layers"]
    experts = Experts(
        num_experts=config["n_routed_experts"],
        top_k=config["num_experts_per_tok"],
        ffn_hidden_size=config["moe_intermediate_size"],
        shared_ffn_hidden_size=config["moe_intermediate_size"] * config["n_shared_experts"],
        scoring="sigmoid",
        normalised=config.get("norm_topk_prob", True),
        scale=config["routed_scaling_factor"],
        groups=config["n_group"],
        top_k_groups=config["topk_group"],
    )
    dense, dense_layers = DenseMlp(config["intermediate_size"]), config["first_k_dense_replace"]
    layers = [Layer(attention, dense if index < dense_layers else experts) for index in range(num_layers)]

    def layer_mappings(layer: decoder.LayerMapper) -> Iterator[ParamMapping]:
        yield from layer.norms()
        yield from _attention_mappings(layer, latent)
        yield from layer.mlp()
        if layer.index < dense_layers:
            return
        bias = layer.weight("mlp.gate.e_score_correction_bias", experts.num_experts, float32=True)
        yield layer.mapping("mlp.router.choice_bias", bias)
        if experts.shared_ffn_hidden_size:
            yield from layer.dense_mlp("mlp.shared_experts", experts.shared_ffn_hidden_size)

    predictors = tuple(
        f"model.layers.{num_layers + extra}." for extra in range(config.get("num_nextn_predict_layers", 0))
    )
    return decoder.describe(config, layers, layer_mappings, carried=predictors)


def _attention(config: HubConfig, latent: Latent) -> Attention:
    heads, size = config["num_attention_heads"], config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
    if size % 8 or not latent.value_size <= size <= 256:
        raise config.refuse("qk_nope_head_dim + qk_rope_head_dim", size, "a multiple of 8, from v_head_dim to 256")
    rope, scale = config.rope(config["qk_rope_head_dim"], also="mscale mscale_all_dim"), size**-0.5
    if rope.kind == "yarn":
        options = config.inner(rope.options)
        options.require(truncate=True)
        rotated, all_channels = (yarn_gain(options["factor"], options[key]) for key in ("mscale", "mscale_all_dim"))
        rope, scale = replace(rope, magnitude=rotated / all_channels), scale * all_channels**2
    elif rope.kind != "default":
        raise config.refuse("rope_type", rope.kind, "default or yarn")
    return Attention(heads, heads, size, scale, replace(rope, interleaved=True), latent=latent)


def _attention_mappings(layer: decoder.LayerMapper, latent: Latent) -> Iterator[ParamMapping]:
    heads, size, rotated = layer.attention.heads, layer.attention.head_size, layer.attention.rope.size
    for ours, down, up, rank, extra, unit in (
        ("q", "q_a_proj", "q_b_proj", latent.query_rank, 0, size),
        ("kv", "kv_a_proj_with_mqa", "kv_b_proj", latent.key_rank, rotated, size - rotated + latent.value_size),
    ):
        down_weight = layer.weight(f"self_attn.{down}.weight", rank + extra, layer.hidden)
        up_weight = layer.weight(f"self_attn.{up}.weight", heads * unit, rank, axis=0, unit=unit)
        yield layer.mapping(f"self_attention.{ours}_down.weight", down_weight, group="attention")
        yield layer.norm(f"self_attention.{ours}_norm", f"self_attn.{ours}_a_layernorm", rank)
        yield layer.mapping(f"self_attention.{ours}_up.weight", up_weight, group="attention")
    yield layer.attention_output(latent.value_size)


ARCHITECTURES = {"DeepseekV3ForCausalLM": describe}
