"""Layouts, adapters and model configs are checked before the queue."""

import json

import pytest

from benchmarks.shapes import DEEPSEEK_V3, QWEN3_235B

GEMMA_27B = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "text_config": {"num_hidden_layers": 62, "hidden_size": 5376, "intermediate_size": 21504, "head_dim": 128}
    | {"num_attention_heads": 32, "num_key_value_heads": 16, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
}
QWEN3_5 = {"architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text", "vocab_size": 64}
QWEN3_5 |= {"hidden_size": 64, "num_hidden_layers": 4, "max_position_embeddings": 4096}
QWEN3_5 |= {"num_attention_heads": 16, "num_key_value_heads": 2, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
QWEN3_5 |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "num_experts": 8, "num_experts_per_tok": 2}
QWEN3_5 |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
NEW = {"architectures": ["NewForCausalLM"], "model_type": "new", "hidden_size": 64, "n_layer": 2, "vocab_size": 64}
NEW |= {"num_attention_heads": 4}
WRAPPED = {"architectures": ["NewForConditionalGeneration"], "text_config": NEW}
EXPERT_PARALLEL = "train.backend=fsdp rollout.tp=2 rollout.ep=2"


def arguments(user, model, words):
    user.write("model/config.json", json.dumps(model))
    return ["recipe=r.yaml", "cluster=gb200", "gpus=64", *words.split()]


@pytest.mark.parametrize(
    ("model", "words", "says"),
    [
        (
            QWEN3_235B,
            "train.tp=2 train.pp=4 train.cp=2 train.ep=16 rollout.tp=8",
            "DP 4, TP 2, CP 2, EP 16, PP 4 with 23 + 24 + 24 + 23",
        ),
        (
            QWEN3_235B,
            "train.pp=4 train.first_stage_layers=26 train.last_stage_layers=16 rollout.tp=8 train.ep=16",
            "26 + 26 + 26 + 16 layers",
        ),
        (QWEN3_235B, "train.pp=4 train.last_stage_layers=22 rollout.tp=8", "24 + 24 + 24 + 22 layers"),
        (DEEPSEEK_V3, "train.pp=8 rollout.tp=32 rollout.ep=32", "7 + 8 + 8 + 8 + 8 + 8 + 8 + 6 layers"),
        (GEMMA_27B, "train.tp=4 rollout.tp=2 lora.rank=8 lora.targets=[q_proj,mlp]", "generating with DP 32, TP 2"),
        (NEW | {"num_experts": [4, 4], "moe_intermediate_size": [32, 32]}, EXPERT_PARALLEL, "TP 2, EP 2"),
        (QWEN3_5, "train.backend=fsdp lora.rank=8", "the routed experts get no adapter"),
        (NEW | {"moe_num_experts": 4}, EXPERT_PARALLEL, "TP 2, EP 2"),
        (NEW | {"ffn_config": {"moe_num_experts": 4}}, EXPERT_PARALLEL, "TP 2, EP 2"),
    ],
)
def test_the_layout_is_printed(user, model, words, says):
    assert says in user("submit", "--dry-run", *arguments(user, model, words)).stderr


@pytest.mark.parametrize(
    ("model", "words", "says"),
    [
        (QWEN3_235B, "train.tp=2 train.pp=3", "train.tp=2 x train.pp=3: does not divide the 64 ranks"),
        (QWEN3_235B, "train.tp=8", "train.tp=8: does not divide the 4 key-value heads; make it one of 1, 2, 4"),
        (QWEN3_235B, "train.ep=32 train.pp=4", "train.ep=32 x train.pp=4: does not divide the 64 ranks"),
        (QWEN3_235B, "gpus=96 train.ep=3", "train.ep=3: does not divide the 128 experts"),
        (QWEN3_235B, "gpus=96 train.pp=96", "train.pp=96: the model has only 94 layers"),
        (QWEN3_235B, "train.pp=4 train.first_stage_layers=20", "leaves 74 of the 94 layers for 3 other stage(s)"),
        (QWEN3_235B, "train.pp=2 train.first_stage_layers=40 train.last_stage_layers=40", "remove it to get 47 + 47"),
        (QWEN3_235B, "train.pp=2 train.first_stage_layers=94", "must be equal and not empty"),
        (QWEN3_235B, "train.tp=2 train.sequence_parallel=false", "experts need it"),
        (QWEN3_235B, "gpus=128 rollout.tp=128", "rollout.tp=128: does not divide the 64 attention heads"),
        (QWEN3_235B, "lora.rank=8 lora.targets=mlp", "lora.targets=mlp: the model has no such part; choose from"),
        (QWEN3_235B, "lora.rank=8 lora.targets=q_prj", "did you mean q_proj?"),
        (QWEN3_235B | {"mlp_only_layers": [0]}, "", "mlp_only_layers=[0], which is not supported"),
        (QWEN3_5, "train.cp=2", "train.cp=2: context parallelism cannot split the model's recurrent layers"),
        (QWEN3_5, "rollout.tp=8", "rollout.tp=8: does not divide the 4 key heads of the recurrent layers"),
        (QWEN3_5, "train.backend=fsdp lora.rank=8 lora.targets=experts", "train.backend=fsdp cannot adapt experts"),
        (QWEN3_5 | {"attn_output_gate": False}, "", "attn_output_gate=False, which is not supported"),
        (QWEN3_5 | {"partial_rotary_factor": 0.3}, "", "partial_rotary_factor=0.3, which is not supported"),
        (DEEPSEEK_V3 | {"scoring_func": "softmax"}, "", "scoring_func=softmax, which is not supported"),
        (DEEPSEEK_V3 | {"quantization_config": {"quant_method": "awq"}}, "", "quantization_config="),
        (
            DEEPSEEK_V3,
            "train.backend=fsdp train.tp=2",
            "train.tp=2: train.backend=fsdp has no tensor parallelism for DeepseekV3",
        ),
        (
            NEW | {"architectures": ["GptOssForCausalLM"]},
            "train.backend=fsdp train.tp=2",
            "has no tensor parallelism for GptOss",
        ),
        (NEW | {"hidden_size": "64"}, "train.backend=fsdp", "hidden_size=64, which is not supported"),
        (NEW | {"n_layer": 2.5}, "train.backend=fsdp", "use a model with n_layer=a whole number above 0"),
        (NEW | {"head_dim": [32, None]}, "train.backend=fsdp", "head_dim=[32, None], which is not supported"),
        (NEW | {"quantization_config": "fp8"}, "train.backend=fsdp", "a malformed field"),
        (WRAPPED, "", "or set train.backend=fsdp"),
        (GEMMA_27B, "train.ep=2", "train.ep=2: the model has no experts"),
        (GEMMA_27B, "train.freeze_router=true", "train.freeze_router=True: the model has no experts"),
        (GEMMA_27B, "rollout.tp=2 rollout.ep=2", "rollout.ep=2: the model has no experts"),
        (GEMMA_27B | {"text_config": GEMMA_27B["text_config"] | {"final_logit_softcapping": 30}}, "", "softcapping=30"),
    ],
)
def test_what_cannot_work_is_refused_by_name(user, model, words, says):
    assert says in user.refused(*arguments(user, model, words))


@pytest.mark.parametrize(
    ("model", "says"),
    [(WRAPPED, "only its text model is trained"), (NEW | {"auto_map": {}}, "its remote code is not run")],
)
def test_what_only_the_job_can_settle_gets_a_notice(user, model, says):
    said = user("submit", "--dry-run", *arguments(user, model, "train.backend=fsdp")).stderr
    assert says in said and "model_type=new" in said
