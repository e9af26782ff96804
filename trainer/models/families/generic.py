"""Any causal language model without a family, described from its config.json alone.

Its tensors are known only after transformers has built it, which happens in the job.
"""

import functools
from pathlib import Path
from typing import Any, Literal

from trainer.core.errors import UserError
from trainer.core.files import read_json
from trainer.models.architecture import PREFIX, Architecture, Attention, DenseMlp, Experts, Layer, Rope
from trainer.models.hub_config import HubConfig

CAUSAL = ("ForCausalLM", "LMHeadModel")
UNLIMITED = 1 << 20
LEARNED_POSITIONS = ("opt", "gpt_neo", "biogpt")  # beside the types that count their positions in `n_positions`
# transformers has no tensor-parallel plan of column and row shards for these, whatever their config.json says.
WITHOUT_TP = ("DeepseekV3ForCausalLM", "Glm4MoeLiteForCausalLM", "GptOssForCausalLM")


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
    if problem := obstacle(config):
        raise UserError(f"{setting}: {problem}, so train.backend=fsdp cannot load it; use another model")
    fields = config.inner(config.get("ffn_config", {}) | config.get("attn_config", {}) | _text(config))
    fields.require(is_causal=True)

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
        length_sets=_length_sets(fields),
        has_family=False,
        fsdp_tp=name not in WITHOUT_TP,
        quantization=config.quantization() or fields.quantization(),
        prefix=PREFIX if wraps(config) else "",
    )


@functools.cache
def model_types() -> dict[str, list[str]]:
    """Return the model types of the locked transformers, by whether FSDP2 can load them, and if not, why."""
    return read_json(Path(__file__).parents[1] / "model_types.json")


def model_type(config: HubConfig) -> Any:
    """Return the type of the text model."""
    return _text(config).get("model_type")


def obstacle(config: HubConfig) -> str | None:
    """Return why FSDP2 is known not to load the model, or None."""
    kind = model_type(config)
    if kind in model_types()["not_causal"]:
        return f"transformers has no causal text model for its model_type={kind}"
    if kind in model_types()["rearranged"]:
        return f"transformers splits or transposes the stored tensors of its model_type={kind}"
    return None


def doubts(config: HubConfig) -> list[str]:
    """Return notices about what is not trained or run, and about a type that only a newer transformers could know."""
    kind = model_type(config)
    unknown = f"the job will fail unless the nodes' transformers has a causal class for model_type={kind}"
    reasons = {
        "only its text model is trained": wraps(config),
        "its remote code is not run": "auto_map" in config.values,
        unknown: kind not in model_types()["loadable"],
    }
    return [f"{config.setting}: {reason}" for reason, given in reasons.items() if given]


def _text(config: HubConfig) -> dict[str, Any]:
    return config["text_config"] if wraps(config) else config.values


def _length_sets(text: HubConfig) -> Literal["embeddings", "angles"] | None:
    """Return the part of the model that its context length determines, if any."""
    if text.get("n_positions", None) or text.get("model_type", None) in LEARNED_POSITIONS:
        return "embeddings"
    given = text.get("rope_scaling", None) or text.get("rope_parameters", {})
    for rope in (each for each in (given, *given.values()) if isinstance(each, dict)):
        kind = rope.get("rope_type", rope.get("type"))
        # transformers takes YaRN's two numbers from the context length, unless both are given.
        implied = kind == "yarn" and not (rope.get("factor") and rope.get("original_max_position_embeddings"))
        if implied or kind in ("dynamic", "longrope", "su"):
            return "angles"
    return None
