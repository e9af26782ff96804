"""Building blocks for families: the common parts of a decoder, and their tensor names in Hugging Face and Megatron."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from trainer.models.architecture import Architecture, Attention, DenseMlp, Experts, Layer
from trainer.models.hub_config import HubConfig
from trainer.models.weights import Group, ParamMapping, Weight


@dataclass(frozen=True)
class LayerMapper:
    """Builds the parameter mappings of one layer. Its methods take names that are relative to the layer."""

    index: int
    hidden: int
    layer: Layer

    @property
    def attention(self) -> Attention:
        assert isinstance(self.layer.mixer, Attention)
        return self.layer.mixer

    def weight(self, name: str, *shape: int, **traits: Any) -> Weight:
        """Return one of the layer's Hugging Face tensors. `traits` are further fields of `Weight`."""
        return Weight(f"model.layers.{self.index}.{name}", shape, self.index, **traits)

    def mapping(self, parameter: str, *parts: Weight, group: Group | None = None) -> ParamMapping:
        """Return the mapping of the Megatron parameter that holds `parts`, one after the other."""
        return ParamMapping(f"decoder.layers.{self.index}.{parameter}", parts, group)

    def norm(self, megatron_name: str, hub_name: str, size: int | None = None) -> ParamMapping:
        """Return the mapping of one norm, given its name in Megatron and in Hugging Face."""
        return self.mapping(f"{megatron_name}.weight", self.weight(f"{hub_name}.weight", size or self.hidden))

    def norms(self, before_mlp: str = "post_attention_layernorm") -> Iterator[ParamMapping]:
        """Yield the mappings of the norms before attention and before the MLP."""
        yield self.norm("input_layernorm", "input_layernorm")
        yield self.norm("pre_mlp_layernorm", before_mlp)

    def grouped_attention(self) -> Iterator[ParamMapping]:
        """Yield the mappings of grouped-query attention. Megatron fuses queries, keys and values into one matrix."""
        attention, size = self.attention, self.attention.head_size
        queries = (attention.heads, 2 * size if attention.output_gate else size)  # each is followed by its gate
        heads = {"q": queries, "k": (attention.kv_heads, size), "v": (attention.kv_heads, size)}

        def projections(kind: str, *columns: int) -> list[Weight]:
            return [
                self.weight(f"self_attn.{part}_proj.{kind}", count * unit, *columns, axis=0, unit=unit)
                for part, (count, unit) in heads.items()
            ]

        yield self.mapping("self_attention.linear_qkv.weight", *projections("weight", self.hidden), group="attention")
        if attention.qkv_bias:
            yield self.mapping("self_attention.linear_qkv.bias", *projections("bias"))
        for part in "qk" if attention.qk_norm else "":
            yield self.norm(f"self_attention.{part}_norm", f"self_attn.{part}_norm", size)
        yield self.attention_output(size)

    def attention_output(self, size: int) -> ParamMapping:
        """Return the mapping of attention's output projection, for value heads of `size` channels."""
        weight = self.weight("self_attn.o_proj.weight", self.hidden, self.attention.heads * size, axis=1, unit=size)
        return self.mapping("self_attention.linear_proj.weight", weight, group="attention")

    def mlp(self) -> Iterator[ParamMapping]:
        """Yield the mappings of the layer's MLP. It is dense, or has experts that are stored one by one."""
        mlp = self.layer.mlp
        return self._routed_mlp(mlp) if isinstance(mlp, Experts) else self.dense_mlp("mlp", mlp.ffn_hidden_size)

    def dense_mlp(self, name: str, width: int, hub_name: str | None = None) -> Iterator[ParamMapping]:
        """Yield the mappings of a gated MLP. By default, it has the same `name` in Megatron and in Hugging Face."""
        inputs, output = self._gated(hub_name or name, width)
        yield self.mapping(f"{name}.linear_fc1.weight", *inputs, group="mlp")
        yield self.mapping(f"{name}.linear_fc2.weight", output, group="mlp")

    def _routed_mlp(self, experts: Experts) -> Iterator[ParamMapping]:
        every = [
            self._gated(f"mlp.experts.{index}", experts.ffn_hidden_size, index) for index in range(experts.num_experts)
        ]
        router = self.weight("mlp.gate.weight", experts.num_experts, self.hidden, float32=experts.float32_router)
        yield self.mapping("mlp.router.weight", router)
        yield self.mapping(
            "mlp.experts.linear_fc1.weight", *(w for inputs, _ in every for w in inputs), group="experts"
        )
        yield self.mapping("mlp.experts.linear_fc2.weight", *(output for _, output in every), group="experts")

    def _gated(self, name: str, width: int, expert: int | None = None) -> tuple[list[Weight], Weight]:
        inputs = [
            self.weight(f"{name}.{part}_proj.weight", width, self.hidden, axis=0, expert=expert)
            for part in ("gate", "up")
        ]
        return inputs, self.weight(f"{name}.down_proj.weight", self.hidden, width, axis=1, expert=expert)


def attention(
    config: HubConfig,
    head_size: int | None = None,
    theta: float = 10000.0,
    *,
    rotated: float | None = None,
    rope_options: str = "",
    **traits: Any,
) -> Attention:
    """Return the config's grouped-query attention.

    `head_size`, `theta` and `rotated` are the family's defaults. `HubConfig.rope` explains the last two, and takes
    `rope_options` as `also`.
    """
    heads = config["num_attention_heads"]
    size = config.head_size(head_size or config["hidden_size"] // heads)
    kv_heads = config.get("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.refuse("num_key_value_heads", kv_heads, f"a divisor of its {heads} heads")
    return Attention(heads, kv_heads, size, size**-0.5, config.rope(size, theta, rope_options, rotated), **traits)


def describe(
    config: HubConfig,
    layers: Sequence[Layer],
    layer_mappings: Callable[[LayerMapper], Iterable[ParamMapping]],
    **traits: Any,
) -> Architecture:
    """Return the architecture of a decoder with these layers, adding the embedding, the final norm and the head.

    `layer_mappings` yields the parameter mappings of one layer. `traits` are further fields of `Architecture`.
    """
    hidden, vocabulary, last = config["hidden_size"], config["vocab_size"], len(layers) - 1
    padding = config.get("pad_token_id", None)
    embedding = Weight("model.embed_tokens.weight", (vocabulary, hidden), 0, axis=0, vocabulary=True)
    config.require(is_causal=True, per_layer_config={})
    model = Architecture(
        name=config["architectures"][0],
        hidden=hidden,
        vocabulary=vocabulary,
        max_positions=config["max_position_embeddings"],
        tied=True,
        padding_token=padding + vocabulary if padding is not None and padding < 0 else padding,
        norm_epsilon=config.get("rms_norm_eps", 1e-6),
        layers=tuple(layers),
        quantization=config.quantization(),
        mappings=(
            ParamMapping("embedding.word_embeddings.weight", (embedding,)),
            *(each for index, layer in enumerate(layers) for each in layer_mappings(LayerMapper(index, hidden, layer))),
            ParamMapping("decoder.final_layernorm.weight", (Weight("model.norm.weight", (hidden,), last),)),
        ),
        **traits,
    )
    return model if config.get("tie_word_embeddings", False) else model.untied()


def plain(config: HubConfig, attention: Attention, experts: Experts | None = None) -> Architecture:
    """Return the architecture of a model whose layers are all the same, as in Llama and Qwen."""
    config.require(
        hidden_act="silu", use_sliding_window=False, layer_types=["full_attention"] * config["num_hidden_layers"]
    )

    def layer_mappings(layer: LayerMapper) -> Iterator[ParamMapping]:
        yield from layer.norms()
        yield from layer.grouped_attention()
        yield from layer.mlp()

    layer = Layer(attention, experts or DenseMlp(config["intermediate_size"]))
    return describe(config, [layer] * config["num_hidden_layers"], layer_mappings)
