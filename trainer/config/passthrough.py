"""Checks `rollout.vllm.*` and `train.megatron.*` without importing the engines.

`engine_keys.json` lists the pinned versions' options and their types; `scripts/engine_keys.py` writes it.
"""

import functools
import json
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from trainer.core import yamlio
from trainer.core.schema import suggest

TYPES: dict[str, tuple[type, ...]] = {"bool": (bool,), "int": (int,), "float": (int, float), "str": (str,)}
NEEDED_BY_TRAINER = "the trainer must set this option itself, so remove it"

# Options that users may not set, as space-separated patterns, each with what to do instead.
VLLM_RESERVED = {
    "model tokenizer revision": "set model.path and model.revision",
    "dtype": "set model.dtype",
    "seed": "set seed",
    "tensor_parallel_size": "set rollout.tp",
    "enable_expert_parallel": "set rollout.ep",
    "gpu_memory_utilization": "set rollout.gpu_memory_utilization",
    "max_model_len": "set data.max_prompt_tokens and rollout.max_new_tokens",
    "mm_processor_kwargs": "set data.min_pixels and data.max_pixels",
    "*lora*": "see lora.rank",
    "return_sampling_mask": "set rollout.top_p or rollout.top_k",
    "*generation_config": "set rollout.temperature",
    "*eplb* expert_placement_strategy *elastic_ep* cpu_offload_* offload_* model_impl model_class_overrides "
    "sleep_preserve_parameter_names weight_transfer_config": "weight sync needs vLLM's usual weight layout; remove it",
    "*parallel* distributed_executor_backend nnodes node_rank master_* worker_cls load_format logprobs_mode "
    "enable_sleep_mode skip_tokenizer_init quantization* hf_overrides hf_config_path config_format "
    "mm_device_do_normalize mm_encoder_tp_mode limit_mm_per_prompt language_model_only "
    "speculative_config spec_*": NEEDED_BY_TRAINER,
}
MEGATRON_RESERVED = {
    "lr min_lr": "set train.lr, train.schedule and train.min_lr",
    "weight_decay": "set train.weight_decay",
    "clip_grad grad_norm_skip_threshold": "set train.max_grad_norm",
    "adam_*": "set train.betas and train.eps",
    "bf16 fp16 params_dtype pipeline_dtype": "set model.dtype",
    "*_parallel_size": "set train.tp, train.pp, train.cp or train.ep",
    "sequence_parallel": "set train.sequence_parallel",
    "num_layers_in_* pipeline_model_parallel_layout": "set train.first_stage_layers and train.last_stage_layers",
    "moe_token_dispatcher_type": "set train.dispatcher",
    "optimizer_cpu_offload optimizer_offload_fraction": "set train.optimizer_on_host",
    "recompute_granularity": "set train.recompute",
    "fp8* fp4* tp_comm_* gradient_accumulation_fusion apply_rope_fusion attention_backend transformer_impl "
    "use_precision_aware_optimizer use_te_* cpu_offloading* moe_*fusion": "it needs Transformer Engine; remove it",
}
# Only these options are allowed. Megatron's others would make the model differ from the one that vLLM runs, or belong
# to code that is not used.
MEGATRON_HONOURED = (
    "overlap_grad_reduce bucket_size pad_buckets_for_high_nccl_busbw check_for_nan_in_grad check_for_large_grads "
    "recompute_method recompute_num_layers bias_activation_fusion bias_dropout_fusion moe_router_dtype "
    "batch_p2p_comm batch_p2p_sync deallocate_pipeline_outputs"
)


@functools.cache
def options() -> dict[str, dict[str, str]]:
    """Return the engines' options, as config class -> option -> the name of its type."""
    return json.loads(Path(__file__).with_name("engine_keys.json").read_text())


def check_vllm(values: dict[str, Any]) -> dict[str, Any]:
    """Check `rollout.vllm`, and return its values with their types."""
    return _check(values, "rollout.vllm", options()["EngineArgs"], VLLM_RESERVED)


def check_megatron(values: dict[str, Any]) -> dict[str, Any]:
    """Check `train.megatron`, and return its values with their types."""
    known = {key: kind for name, fields in options().items() if name != "EngineArgs" for key, kind in fields.items()}
    others = " ".join(known.keys() - MEGATRON_HONOURED.split())
    allowed = MEGATRON_HONOURED.replace(" ", ", ")
    remedy = f"it would have no effect, or change the model; the allowed options are {allowed}"
    return _check(values, "train.megatron", known, MEGATRON_RESERVED | {others: remedy})


def meant_for(config_class: type, values: dict[str, Any]) -> dict[str, Any]:
    """Return those of `values` that are options of one of Megatron's config classes."""
    return {key: value for key, value in values.items() if key in options()[config_class.__name__]}


def _check(values: dict[str, Any], prefix: str, known: dict[str, str], reserved: dict[str, str]) -> dict[str, Any]:
    typed = yamlio.infer(values)
    for key, value in typed.items():
        where = f"{prefix}.{key}={value}"
        if key not in known:
            remedy = suggest(key, known) or "see the engine's documentation"
            raise ValueError(f"{where}: the pinned version has no such option; {remedy}")
        for patterns, remedy in reserved.items():
            if any(fnmatchcase(key, pattern) for pattern in patterns.split()):
                raise ValueError(f"{where}: cannot be passed through; {remedy}")
        if value is not None and type(value) not in TYPES.get(known[key], (type(value),)):
            raise ValueError(f"{where}: has the wrong type; give a value of type {known[key]}")
    return {key: value for key, value in typed.items() if value is not None}  # null unsets a recipe's option
