"""The largest published models, as their config.json describes them, and layouts that are used to train them."""

from dataclasses import dataclass
from typing import Any

QWEN3_235B = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_hidden_layers": 94,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1536,
    "norm_topk_prob": True,
}
DEEPSEEK_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "num_hidden_layers": 61,
    "num_nextn_predict_layers": 1,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "vocab_size": 129280,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
}


@dataclass(frozen=True)
class Case:
    model: dict[str, Any]
    gpus: int
    train: dict[str, Any]
    rollout: dict[str, int]
    lora_rank: int = 0


CASES = {
    "qwen3-235b": Case(QWEN3_235B, 64, {"tp": 2, "pp": 4, "cp": 2, "ep": 16}, {"tp": 8}),
    "qwen3-235b-lora": Case(
        QWEN3_235B, 32, {"tp": 4, "pp": 4, "ep": 8, "first_stage_layers": 26, "last_stage_layers": 16}, {"tp": 16}, 32
    ),
    "deepseek-v3": Case(DEEPSEEK_V3, 128, {"pp": 8, "ep": 16}, {"tp": 32}),
    "deepseek-v3-long": Case(DEEPSEEK_V3, 128, {"tp": 4, "pp": 8, "cp": 4, "ep": 16}, {"tp": 32}),
    "deepseek-v3-ep": Case(DEEPSEEK_V3, 256, {"pp": 8, "ep": 32}, {"tp": 32, "ep": 32}),
}
