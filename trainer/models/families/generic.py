"""Any causal language model without a family, described from its config.json alone.

Its tensors are known only after transformers has built it, which happens in the job.
"""

from typing import Any

from trainer.core.errors import UserError
from trainer.models.architecture import PREFIX, Architecture, Attention, DenseMlp, Experts, Layer, Rope
from trainer.models.hub_config import HubConfig

CAUSAL = ("ForCausalLM", "LMHeadModel")
UNLIMITED = 1 << 20
ARCHITECTURES: dict[str, Any] = {}  # it claims no name: it is the fallback of train.backend=fsdp


def wraps(config: HubConfig) -> bool:
    """Return whether the model is a multimodal wrapper around a text model."""
    return isinstance(config.values.get("text_config"), dict)


def takes(config: HubConfig, name: Any) -> bool:
    """Return whether the architecture `name` looks like a causal text model, or wraps one."""
    return wraps(config) or str(name).endswith(CAUSAL)


def describe(config: HubConfig, setting: str) -> Architecture:
    """Return the model's sizes. For a multimodal wrapper, return those of its text model."""
    name = config["architectures"][0]
    if not takes(config, name):
        raise UserError(
            f"{setting}: its architecture {name} is not a causal text model; "
            f"use one that ends in {CAUSAL[0]}, or has one as its `text_config`"
        )
    text = config["text_config"] if wraps(config) else config.values
    fields = config.inner(config.get("ffn_config", {}) | config.get("attn_config", {}) | text)

    def first(names: str, default: Any = None) -> int:
        """Return the first of these fields that is set. If its value differs between layers, return the largest."""
        key = next((name for name in names.split() if fields.values.get(name)), None)
        if key is None and default is not None:
            return default
        found = fields[key := key or names.split()[0]]
        sizes = found if isinstance(found, list) else [found]
        if any(type(size) is not int for size in sizes) or max(sizes, default=0) < 1:
            raise config.refuse(key, found, "a whole number above 0")
        return max(sizes)

    hidden, heads = first("hidden_size n_embd d_model"), first("num_attention_heads n_head n_heads", 1)
    size = first("head_dim", hidden // heads)
    kv_heads = first("num_key_value_heads kv_n_heads", heads)
    attention = Attention(heads, kv_heads, size, size**-0.5, Rope("default", 1e4, size))
    width = first("intermediate_size n_inner ffn_dim ffn_hidden_size", 4 * hidden)
    mlp: DenseMlp | Experts = DenseMlp(width)
    if count := first("num_experts num_local_experts n_routed_experts moe_num_experts", 0):
        top_k = first("num_experts_per_tok top_k_experts moe_k moe_topk moe_top_k", 1)
        mlp = Experts(count, top_k, first("moe_intermediate_size", width))
    return Architecture(
        name=name,
        hidden=hidden,
        vocabulary=first("vocab_size"),
        max_positions=first("max_position_embeddings n_positions max_seq_len", UNLIMITED),
        tied=False,
        norm_epsilon=0.0,
        layers=(Layer(attention, mlp),) * first("num_hidden_layers n_layer n_layers"),
        mappings=(),
        has_family=False,
        quantization=config.quantization() or fields.quantization(),
        prefix=PREFIX if wraps(config) else "",
    )


def doubts(config: HubConfig) -> list[str]:
    """Return warnings about what cannot be checked without transformers, which only the job has."""
    text = config["text_config"] if wraps(config) else config.values
    unless = f"the job will fail unless transformers has a causal class for model_type={text.get('model_type')}"
    reasons = {
        "only its text model is trained": wraps(config),
        "its remote code is not run": "auto_map" in config.values,
    }
    return [f"{config.setting}: {reason}, so {unless}" for reason, given in reasons.items() if given]
