"""Building blocks for families with multi-head latent attention (MLA), as DeepSeek-V3 introduced it."""

from collections.abc import Iterator
from dataclasses import replace

from trainer.models.architecture import Attention, Latent
from trainer.models.decoder import LayerMapper
from trainer.models.hub_config import HubConfig, yarn_gain
from trainer.models.weights import ParamMapping

NORM_EPSILON = 1e-6  # transformers and the publishers' own code use this one, whatever `rms_norm_eps` says


def describe(config: HubConfig) -> Attention:
    """Return the config's latent attention."""
    config.require(attention_bias=False, rope_interleave=True)
    if config.get("q_lora_rank", None) is None:  # such as Moonlight, whose queries have no low-rank step
        raise config.refuse("q_lora_rank", "null", "a number")
    latent = Latent(config["q_lora_rank"], config["kv_lora_rank"], config["v_head_dim"], NORM_EPSILON)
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


def mappings(layer: LayerMapper) -> Iterator[ParamMapping]:
    """Yield the parameter mappings of a layer's latent attention."""
    attention, latent = layer.attention, layer.attention.latent
    assert latent
    heads, size, rotated = attention.heads, attention.head_size, attention.rope.size
    for ours, down, up, rank, extra, unit in (
        ("q", "q_a_proj", "q_b_proj", latent.query_rank, 0, size),
        ("kv", "kv_a_proj_with_mqa", "kv_b_proj", latent.key_rank, rotated, size - rotated + latent.value_size),
    ):
        down_weight = layer.weight(f"self_attn.{down}.weight", rank + extra, layer.hidden)
        up_weight = layer.weight(f"self_attn.{up}.weight", heads * unit, rank, axis=0, unit=unit)
        yield layer.mapping(f"self_attention.{ours}_down.weight", down_weight, group="attention")
        yield layer.norm(f"self_attention.{ours}_norm", f"self_attn.{ours}_a_layernorm", rank)
        expansion = layer.mapping(f"self_attention.{ours}_up.weight", up_weight, group="attention")
        yield replace(expansion, absorbed=ours == "kv")
    yield layer.attention_output(latent.value_size)
