"""Qwen3-MoE: Qwen3 with experts in every layer."""

from trainer.models import decoder
from trainer.models.architecture import Architecture, Experts
from trainer.models.hub_config import HubConfig


def describe(config: HubConfig) -> Architecture:
    config.require(attention_bias=False, decoder_sparse_step=1, mlp_only_layers=[])
    experts = Experts(
        num_experts=config.get("num_local_experts", None) or config["num_experts"],
        top_k=config["num_experts_per_tok"],
        ffn_hidden_size=config["moe_intermediate_size"],
        normalised=config.get("norm_topk_prob", False),
        limits_rollout_tp=True,
    )
    return decoder.plain(config, decoder.attention(config, qk_norm=True), experts)


ARCHITECTURES = {"Qwen3MoeForCausalLM": describe}
