"""The arguments with which vLLM builds the model that is trained, in the run's precision and without its weights."""

import functools
from typing import Any

from trainer.config import Config
from trainer.devices import Device
from trainer.models import adapters
from trainer.models.architecture import Tower
from trainer.models.parallel import RolloutLayout
from trainer.runtime.distributed import TIMEOUT
from trainer.weights.pretrained import Pretrained

SPARE_TOKENS = 64  # a sequence's last block is partly empty, and a window may straddle one more
LOGITS_DTYPE = "float32"  # as in the trainer. In bfloat16, a logit near 27 would be off by up to 0.06


def engine_arguments(config: Config, base: Pretrained, device: Device, layout: RolloutLayout) -> dict[str, Any]:
    """Return the arguments of `vllm.LLM`. The user's `rollout.vllm` options override ours."""
    model = base.architecture
    length = config.longest(model.max_positions)
    kv_bytes = model.cached_numbers(layout.tp) * device.dtype.itemsize * (length + SPARE_TOKENS)
    sequences = -(-config.algorithm.samples_per_step // layout.replicas)
    ours = {
        "model": str(base.folder),
        "hf_overrides": functools.partial(_text_config, model.name, model.tied, config.model.max_positions),
        "dtype": str(device.dtype).removeprefix("torch."),
        "max_model_len": length,
        # vLLM's own data parallelism would spread the experts over all replicas, and make them step together.
        "tensor_parallel_size": layout.tp,
        "enable_expert_parallel": layout.ep > 1,
        "distributed_executor_backend": "external_launcher",
        "distributed_timeout_seconds": int(TIMEOUT.total_seconds()),
        "cpu_distributed_timeout_seconds": int(TIMEOUT.total_seconds()),
        # The weights are read once, by the trainer; the engine gets them in each weight sync.
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        # The model's own sampling defaults (top-k, penalties) would change the distribution behind the loss's back.
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
        "disable_log_stats": True,
        "seed": 0,
    }
    if model.tower:
        ours |= _image_arguments(model.tower, length)
        ours["hf_overrides"] = functools.partial(_whole_config, model.tied, config.model.max_positions)
    if sent := adapters.for_engine(model, config, device.dtype.itemsize):
        kinds = sorted({adapter.kind for adapter in sent})
        ours |= {"enable_lora": True, "max_lora_rank": adapters.engine_rank(config.lora), "lora_target_modules": kinds}
    options = device.engine_options(model, kv_bytes, sequences, config.rollout.gpu_memory_utilization)
    return ours | options | device.engine_limits(config, layout.replicas, length) | config.rollout.vllm


def _image_arguments(tower: Tower, length: int) -> dict[str, Any]:
    """Return the arguments for a model with a vision encoder.

    Requests bring their own pixels. vLLM's processor, which needs the tokenizer, is only used to measure memory.
    """
    token_pixels = (tower.patch * tower.merge) ** 2
    return {
        "skip_tokenizer_init": False,
        "limit_mm_per_prompt": {"image": length, "video": 0},
        "mm_processor_kwargs": {"size": {"shortest_edge": token_pixels, "longest_edge": length * token_pixels}},
        "mm_processor_cache_gb": 0,
        "mm_device_do_normalize": False,  # they are normalised already
        "mm_encoder_tp_mode": "data",  # each rank has the whole tower, whose widths few sizes divide
    }


def _whole_config(tied: bool, positions: int | None, config: Any) -> Any:
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
        each.tie_word_embeddings = tied
        each.head_dtype = LOGITS_DTYPE
    if positions:
        config.get_text_config().max_position_embeddings = positions
    return config


def _text_config(name: str, tied: bool, positions: int | None, config: Any) -> Any:
    text = config.get_text_config()
    vars(text).pop("quantization_config", None)
    # DeepSeek's router would otherwise round its scores to bfloat16, and choose other experts than the trainer's.
    text.update({"architectures": [name], "tie_word_embeddings": tied, "moe_router_dtype": "float32"})
    text.head_dtype = LOGITS_DTYPE
    if positions:
        text.max_position_embeddings = positions
    return text
