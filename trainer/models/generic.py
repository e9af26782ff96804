"""Any causal language model, as far as its config.json says. Its tensors are known only once transformers builds it."""

from typing import Any

from trainer.errors import UserError
from trainer.models.architecture import Architecture, Attention, Experts, Rope
from trainer.models.hub_config import HubConfig

CAUSAL = ("ForCausalLM", "LMHeadModel")
UNLIMITED = 1 << 20


def describe(config: HubConfig, setting: str) -> Architecture:
    def first(names: str, default: Any = None) -> Any:
        found = next((config.values[name] for name in names.split() if config.values.get(name)), default)
        return config[names.split()[0]] if found is None else found

    name = config["architectures"][0]
    if not name.endswith(CAUSAL):
        raise UserError(f"{setting}: its architecture {name} is no causal text model; use one that ends in {CAUSAL[0]}")
    hidden, heads = first("hidden_size n_embd d_model"), first("num_attention_heads n_head n_heads", 1)
    size = first("head_dim", hidden // heads)
    attention = Attention(heads, first("num_key_value_heads", heads), size, size**-0.5, Rope("default", 1e4, size))
    width = first("intermediate_size n_inner ffn_dim", 4 * hidden)
    count = first("num_experts num_local_experts n_routed_experts", 0)
    return Architecture(
        name=name,
        hidden=hidden,
        width=width,
        vocabulary=config["vocab_size"],
        max_positions=first("max_position_embeddings n_positions max_seq_len", UNLIMITED),
        tied=False,
        norm_epsilon=0.0,
        attention=(attention,) * first("num_hidden_layers n_layer n_layers"),
        links=(),
        experts=Experts(count, first("num_experts_per_tok", 1), first("moe_intermediate_size", width))
        if count
        else None,
        quantization=config.quantization(),
    )
