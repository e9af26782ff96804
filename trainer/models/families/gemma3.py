"""Gemma 3's text model, alone or in its multimodal wrapper. The vision tower is exported unchanged, and not run."""

from collections.abc import Iterator
from dataclasses import replace

from trainer.models import decoder
from trainer.models.architecture import PREFIX, Architecture, DenseMlp, Layer
from trainer.models.hub_config import HubConfig
from trainer.models.weights import ParamMapping

# The published configs leave out every field that has its default.
DEFAULTS = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
}


def describe(config: HubConfig) -> Architecture:
    config = config.inner(DEFAULTS | config.values)
    config.require(hidden_activation="gelu_pytorch_tanh", attention_bias=False, use_bidirectional_attention=False)
    config.require(attn_logit_softcapping=None, final_logit_softcapping=None)
    ropes = config.get("rope_parameters", {})
    scaling = (ropes.get("full_attention") or {}) | config.get("rope_scaling", {})  # as transformers joins the two
    full_values = config.values | {"rope_scaling": None, "rope_parameters": scaling}
    local = {"rope_parameters": ropes.get("sliding_attention"), "rope_theta": config.get("rope_local_base_freq", None)}
    full = decoder.attention(config.inner(full_values), theta=1e6, qk_norm=True)
    full = replace(full, scale=config["query_pre_attn_scalar"] ** -0.5)
    sliding = replace(full, rope=config.inner(local).rope(full.head_size))
    windows = config.windows(config.get("sliding_window_pattern", 6))
    mlp = DenseMlp(config["intermediate_size"])

    def layer_mappings(layer: decoder.LayerMapper) -> Iterator[ParamMapping]:
        yield from layer.norms(before_mlp="pre_feedforward_layernorm")
        yield from layer.grouped_attention()
        yield layer.norm("self_attention.post_norm", "post_attention_layernorm")
        yield from layer.mlp()
        yield layer.norm("mlp.post_norm", "post_feedforward_layernorm")

    return decoder.describe(
        config,
        [Layer(replace(sliding, window=window) if window else full, mlp) for window in windows],
        layer_mappings,
        activation="gelu",
        zero_centred_norms=True,
        post_norms=True,
        embedding_scale=config["hidden_size"] ** 0.5,
    )


def describe_wrapper(config: HubConfig) -> Architecture:
    """Return the architecture of the text model inside a multimodal checkpoint."""
    outer = {key: config.values[key] for key in ("quantization_config", "tie_word_embeddings") if key in config.values}
    text = describe(config.inner(config["text_config"] | outer | {"architectures": ["Gemma3ForCausalLM"]}))
    return replace(text, prefix=PREFIX, carried=("vision_tower.", "multi_modal_projector."))


ARCHITECTURES = {"Gemma3ForCausalLM": describe, "Gemma3ForConditionalGeneration": describe_wrapper}
