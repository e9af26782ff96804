"""Qwen3.5, dense or with experts: most layers are Gated DeltaNets, and the others have gated attention.

The published checkpoints wrap the text model, with a vision tower and a multi-token-prediction layer beside it.
"""

from collections.abc import Iterator
from dataclasses import replace

from trainer.models import decoder, towers
from trainer.models.architecture import NESTED, Architecture, DeltaNet, DenseMlp, Experts, Layer
from trainer.models.families import qwen3_vl
from trainer.models.hub_config import HubConfig
from trainer.models.weights import ParamMapping

DENSE, ROUTED = "Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM"
WRAPPED = {"Qwen3_5ForConditionalGeneration": DENSE, "Qwen3_5MoeForConditionalGeneration": ROUTED}
PREDICTOR = "mtp."
IMAGE_TOKENS = {"vision_start_token_id": 248053, "image_token_id": 248056, "vision_end_token_id": 248054}


def describe(config: HubConfig) -> Architecture:
    config.require(hidden_act="silu", attention_bias=False)
    # vLLM obeys these fields, and transformers does not.
    config.require(attn_output_gate=True, qkv_bias=False, layer_scale=False, norm_topk_prob=True, mlp_only_layers=[])
    config.require(linear_allow_neg_eigval=False)
    if (gate := config.get("output_gate_type", "silu")) not in ("silu", "swish"):
        raise config.refuse("output_gate_type", gate, "silu or swish")
    attention = decoder.attention(
        config, 256, rotated=0.25, rope_options="mrope_section mrope_interleaved", qk_norm=True, output_gate=True
    )
    recurrent = _delta_net(config)
    mlp = _experts(config) if config["architectures"][0] == ROUTED else DenseMlp(config["intermediate_size"])
    is_recurrent = config.layers_of("linear_attention", config.get("full_attention_interval", 4))
    if all(is_recurrent):
        raise config.refuse("layer_types", "linear_attention throughout", "full_attention for at least one layer")

    def layer_mappings(layer: decoder.LayerMapper) -> Iterator[ParamMapping]:
        yield from layer.norms()
        yield from _delta_net_mappings(layer, recurrent) if is_recurrent[layer.index] else layer.grouped_attention()
        yield from layer.mlp()
        if isinstance(mlp, Experts):
            yield from layer.dense_mlp("mlp.shared_experts", mlp.shared_ffn_hidden_size, "mlp.shared_expert")
            gate = layer.weight("mlp.shared_expert_gate.weight", 1, layer.hidden)
            yield layer.mapping("mlp.shared_experts.gate.weight", gate, group="mlp")

    layers = [Layer(recurrent if each else attention, mlp) for each in is_recurrent]
    return decoder.describe(config, layers, layer_mappings, zero_centred_norms=True, carried=(PREDICTOR,))


def describe_wrapper(config: HubConfig) -> Architecture:
    """Return the architecture of a published checkpoint. A run without images has only its text model."""
    outer = {key: config.values[key] for key in ("quantization_config", "tie_word_embeddings") if key in config.values}
    name = WRAPPED[config["architectures"][0]]
    text = describe(config.inner(config["text_config"] | outer | {"architectures": [name]}))
    text = replace(text, prefix=NESTED, optional_tower=True)
    if not config.images:
        return replace(text, carried=(*text.carried, "model.visual."))
    towers.section(config).require(deepstack_visual_indexes=[])  # vLLM obeys this field, and transformers does not
    text = replace(text, text_type="qwen3_5_moe_text" if name == ROUTED else "qwen3_5_text")
    return qwen3_vl.with_tower(config, text, (11, 11, 10), tokens=IMAGE_TOKENS)


def _delta_net(config: HubConfig) -> DeltaNet:
    shape = DeltaNet(
        key_heads=config["linear_num_key_heads"],
        value_heads=config["linear_num_value_heads"],
        key_size=config["linear_key_head_dim"],
        value_size=config["linear_value_head_dim"],
        convolution=config.get("linear_conv_kernel_dim", 4),
    )
    if shape.value_heads % shape.key_heads:
        raise config.refuse(
            "linear_num_key_heads", shape.key_heads, f"a divisor of its {shape.value_heads} value heads"
        )
    return shape


def _experts(config: HubConfig) -> Experts:
    return Experts(
        num_experts=config["num_experts"],
        top_k=config["num_experts_per_tok"],
        ffn_hidden_size=config["moe_intermediate_size"],
        shared_ffn_hidden_size=config["shared_expert_intermediate_size"],
        shared_gate=True,
        limits_rollout_tp=True,
    )


def _delta_net_mappings(layer: decoder.LayerMapper, shape: DeltaNet) -> Iterator[ParamMapping]:
    mixed, values, heads = sum(shape.channels), shape.channels[2], shape.value_heads
    inputs = [
        layer.weight("linear_attn.in_proj_qkv.weight", mixed, layer.hidden, axis=0, sections=shape.channels),
        layer.weight("linear_attn.in_proj_z.weight", values, layer.hidden, axis=0),
        *(layer.weight(f"linear_attn.in_proj_{name}.weight", heads, layer.hidden, axis=0) for name in "ba"),
    ]
    output = layer.weight("linear_attn.out_proj.weight", layer.hidden, values, axis=1)
    yield layer.mapping("self_attention.in_proj.weight", *inputs, group="attention")
    yield layer.mapping("self_attention.out_proj.weight", output, group="attention")
    others = {
        "convolution": layer.weight(
            "linear_attn.conv1d.weight", mixed, 1, shape.convolution, axis=0, sections=shape.channels
        ),
        "log_decay": layer.weight("linear_attn.A_log", heads, axis=0, float32=True),
        "step_bias": layer.weight("linear_attn.dt_bias", heads, axis=0),
        "output_norm": layer.weight("linear_attn.norm.weight", shape.value_size),
    }
    yield from (layer.mapping(f"self_attention.{name}", weight) for name, weight in others.items())


ARCHITECTURES = {DENSE: describe, ROUTED: describe} | dict.fromkeys(WRAPPED, describe_wrapper)
