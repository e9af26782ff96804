"""Qwen3-VL, dense or with experts: Qwen3 with positions on three axes, and a vision tower that feeds several layers."""

import math
from collections.abc import Sequence
from dataclasses import replace

from trainer.models import decoder, towers
from trainer.models.architecture import NESTED, Architecture, Experts
from trainer.models.hub_config import HubConfig

DENSE, ROUTED = "Qwen3VLForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration"


def describe(config: HubConfig) -> Architecture:
    routed = config["architectures"][0] == ROUTED
    keys = ("architectures", "quantization_config", "tie_word_embeddings")
    text = config.inner(config["text_config"] | {key: config.values[key] for key in keys if key in config.values})
    text.require(attention_bias=False)
    attention = decoder.attention(
        text, None if routed else 128, 5e5, rope_options="mrope_section mrope_interleaved", qk_norm=True
    )
    model = decoder.plain(text, attention, _experts(text) if routed else None)
    model = replace(model, prefix=NESTED, text_type="qwen3_moe" if routed else "qwen3")
    if routed:  # transformers has no such field, and so does not write it
        model = replace(model, vllm_fields={"norm_topk_prob": True})
    deepstack = towers.section(config).get("deepstack_visual_indexes", (8, 16, 24))
    return with_tower(config, model, (24, 20, 20), deepstack)


def with_tower(
    config: HubConfig,
    text: Architecture,
    sections: Sequence[int],
    deepstack: Sequence[int] = (),
    tokens: dict[str, int] = towers.TOKENS,
) -> Architecture:
    """Return a text model with this family's tower. `sections` and `tokens` are defaults for config.json's fields."""
    vision = towers.section(
        config, depth=27, hidden_size=1152, intermediate_size=4304, patch_size=16, num_position_embeddings=2304
    )
    vision.require(hidden_act="gelu_pytorch_tanh", out_hidden_size=text.hidden)
    side = math.isqrt(positions := vision["num_position_embeddings"])
    if side < 1 or side**2 != positions:
        raise config.refuse("vision_config.num_position_embeddings", positions, "a square number")
    if list(deepstack) != sorted({*deepstack} & {*range(vision["depth"])}) or len(deepstack) > text.num_layers:
        supported = f"up to {text.num_layers} of the tower's {vision['depth']} layers, in increasing order"
        raise config.refuse("vision_config.deepstack_visual_indexes", list(deepstack), supported)
    rope = text.attention[0].rope
    if rope.kind != "default":
        raise config.refuse("rope_type", rope.kind, "default")
    config.inner(rope.options).require(mrope_interleaved=True)  # transformers interleaves whatever this field says
    tower = towers.describe(
        config, vision, tokens, layer_norm=True, patch_bias=True, position_grid=side, deepstack=tuple(deepstack)
    )
    return towers.joined(config, text, tower, rope.options.get("mrope_section", sections), alternating=True)


def _experts(text: HubConfig) -> Experts:
    text.require(decoder_sparse_step=1, mlp_only_layers=[], norm_topk_prob=True)  # transformers always normalises
    count = text.get("num_local_experts", None) or text["num_experts"]
    return Experts(count, text["num_experts_per_tok"], text["moe_intermediate_size"], limits_rollout_tp=True)


ARCHITECTURES = dict.fromkeys((DENSE, ROUTED), describe)
