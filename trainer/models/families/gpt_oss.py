"""gpt-oss: attention with sinks and sliding windows, and experts with a clamped SwiGLU, stored in stacked tensors."""

from collections.abc import Iterator
from dataclasses import replace

from trainer.models import decoder
from trainer.models.architecture import Architecture, ClampedSwiglu, Experts, Layer
from trainer.models.hub_config import HubConfig
from trainer.models.weights import ParamMapping

GATE_SLOPE = 1.702
CLAMP = 7.0


def describe(config: HubConfig) -> Architecture:
    config = config.inner({"rms_norm_eps": 1e-5} | config.values)
    config.require(attention_bias=True, tie_word_embeddings=False)
    # vLLM hard-codes these values.
    alternating = [("sliding_attention", "full_attention")[index % 2] for index in range(config["num_hidden_layers"])]
    config.require(swiglu_alpha=GATE_SLOPE, swiglu_limit=CLAMP, rms_norm_eps=1e-5, layer_types=alternating)
    attention = decoder.attention(config, 64, 150000.0, qkv_bias=True, output_bias=True, sinks=True)
    if attention.rope.kind != "yarn":
        raise config.refuse("rope_type", attention.rope.kind, "yarn")
    for key in ("beta_fast", "beta_slow"):  # vLLM has no defaults for them
        config.inner(attention.rope.options)[key]
    count, width, hidden = config["num_local_experts"], config["intermediate_size"], config["hidden_size"]

    def layer_mappings(layer: decoder.LayerMapper) -> Iterator[ParamMapping]:
        yield from layer.norms()
        yield from layer.grouped_attention()
        yield layer.mapping("self_attention.linear_proj.bias", layer.weight("self_attn.o_proj.bias", hidden))
        yield layer.mapping("self_attention.sinks", layer.weight("self_attn.sinks", attention.heads, axis=0))
        yield layer.mapping("mlp.router.weight", layer.weight("mlp.router.weight", count, hidden))
        yield layer.mapping("mlp.router.bias", layer.weight("mlp.router.bias", count))
        for ours, theirs, shape, axis, unit in (
            ("linear_fc1.weight", "gate_up_proj", (hidden, 2 * width), 2, 2),
            ("linear_fc1.bias", "gate_up_proj_bias", (2 * width,), 1, 2),
            ("linear_fc2.weight", "down_proj", (width, hidden), 1, 1),
            ("linear_fc2.bias", "down_proj_bias", (hidden,), None, 1),
        ):
            weight = layer.weight(f"mlp.experts.{theirs}", count, *shape, axis=axis, unit=unit, stacked=True)
            yield layer.mapping(f"mlp.experts.{ours}", weight, group="experts" if len(shape) == 2 else None)

    experts = Experts(
        num_experts=count,
        top_k=config["num_experts_per_tok"],
        ffn_hidden_size=width,
        router_bias=True,
        expert_bias=True,
        transposed=True,
        activation=ClampedSwiglu(limit=CLAMP, slope=GATE_SLOPE, interleaved=True),
    )
    layers = [Layer(replace(attention, window=window), experts) for window in config.windows(pattern=2)]
    return decoder.describe(config, layers, layer_mappings, fsdp_tp=False)


ARCHITECTURES = {"GptOssForCausalLM": describe}
