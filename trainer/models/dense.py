"""The decoder that Llama and Qwen share."""

from collections.abc import Iterator

from trainer.models.architecture import Architecture, HubConfig
from trainer.models.pieces import Link


def describe(config: HubConfig, *, head_size: int | None = None, qkv_bias: bool, qk_norm: bool) -> Architecture:
    config.require(hidden_act="silu", quantization_config=None, use_sliding_window=False)
    hidden, heads, width = config["hidden_size"], config["num_attention_heads"], config["intermediate_size"]
    kv_heads = config.get("num_key_value_heads", heads)
    head_size = config.get("head_dim", head_size or hidden // heads)
    if head_size % 8 or head_size > 256:
        raise config.refuse("head_dim", head_size, "a multiple of 8, up to 256")
    tied = config.get("tie_word_embeddings", False)
    table = (config["vocab_size"], hidden)

    def layer(index: int) -> Iterator[Link]:
        ours, theirs = f"decoder.layers.{index}", f"model.layers.{index}"
        attention, mlp = f"{theirs}.self_attn", f"{theirs}.mlp"
        rows = {"q": heads * head_size, "k": kv_heads * head_size, "v": kv_heads * head_size}
        for kind, columns in {"weight": (hidden,), **({"bias": ()} if qkv_bias else {})}.items():
            parts = {f"{attention}.{part}_proj.{kind}": (count, *columns) for part, count in rows.items()}
            yield Link(f"{ours}.self_attention.linear_qkv.{kind}", parts, groups=kv_heads)
        for part in "qk" if qk_norm else "":
            yield Link(
                f"{ours}.self_attention.{part}_layernorm.weight", {f"{attention}.{part}_norm.weight": (head_size,)}
            )
        yield Link(f"{ours}.self_attention.linear_proj.weight", {f"{attention}.o_proj.weight": (hidden, rows["q"])})
        yield Link(f"{ours}.input_layernorm.weight", {f"{theirs}.input_layernorm.weight": (hidden,)})
        yield Link(f"{ours}.pre_mlp_layernorm.weight", {f"{theirs}.post_attention_layernorm.weight": (hidden,)})
        yield Link(
            f"{ours}.mlp.linear_fc1.weight", {f"{mlp}.{part}_proj.weight": (width, hidden) for part in ("gate", "up")}
        )
        yield Link(f"{ours}.mlp.linear_fc2.weight", {f"{mlp}.down_proj.weight": (hidden, width)})

    return Architecture(
        name=config["architectures"][0],
        layers=config["num_hidden_layers"],
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocabulary=table[0],
        max_positions=config["max_position_embeddings"],
        tied=tied,
        rope=config.rope(),
        megatron={
            "ffn_hidden_size": width,
            "layernorm_epsilon": config.get("rms_norm_eps", 1e-6),
            "add_qkv_bias": qkv_bias,
            "qk_layernorm": qk_norm,
        },
        links=(
            Link("embedding.word_embeddings.weight", {"model.embed_tokens.weight": table}),
            *(link for index in range(config["num_hidden_layers"]) for link in layer(index)),
            Link("decoder.final_layernorm.weight", {"model.norm.weight": (hidden,)}),
            *([] if tied else [Link("output_layer.weight", {"lm_head.weight": table})]),
        ),
    )
