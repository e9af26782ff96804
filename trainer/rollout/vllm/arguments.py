"""The arguments with which vLLM builds the model that is trained, in the run's precision and without its weights."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from trainer.config import Config
from trainer.devices import Device
from trainer.models import Architecture, adapters, positions
from trainer.models.architecture import Rope, Tower
from trainer.models.footprint import Footprint
from trainer.models.parallel import RolloutLayout
from trainer.rollout.vllm import replay
from trainer.runtime.distributed import TIMEOUT
from trainer.weights.pretrained import Pretrained

SPARE_TOKENS = 64  # a sequence's last block is partly empty, and a window may straddle one more
LOGITS_DTYPE = "float32"  # as in the trainer. In bfloat16, a logit near 27 would be off by up to 0.06
# vLLM obeys these fields in any config.json. transformers and the trainer ignore them unless the family has them.
VLLM_ONLY = (
    *("sliding_window", "logit_scale", "n_positions", "seq_length", "seq_len", "max_seq_len", "max_seq_length"),
    *("max_sequence_length", "model_max_length"),
)


def engine_arguments(config: Config, base: Pretrained, device: Device, layout: RolloutLayout) -> dict[str, Any]:
    """Return the arguments of `vllm.LLM`. The user's `rollout.vllm` options override ours."""
    model = base.architecture
    length = config.longest(model.max_positions)
    kv_bytes = model.cached_bytes(layout.tp, device.dtype.itemsize, length + SPARE_TOKENS)
    prompts = max(config.algorithm.prompts_per_step, config.round_prompts)
    sequences = -(-prompts * config.algorithm.samples_per_prompt // layout.replicas)
    overrides = (model.tied, _positions(config, model), VLLM_ONLY if model.has_family else ())
    ours = {
        "model": str(base.folder),
        "hf_overrides": functools.partial(_text_config, model.name, model.vllm_fields, *overrides),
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
        "skip_tokenizer_init": not config.rollout.stop,
        # The model's own sampling defaults (top-k, penalties) would change the distribution behind the loss's back.
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
        "disable_log_stats": True,
        "seed": 0,
    }
    if model.tower:
        ours |= _image_arguments(model.tower, length)
        ours["hf_overrides"] = functools.partial(_vision_config, model.attention[0].rope, model.vllm_fields, *overrides)
    if model.recurrent:  # as in the trainer. A state in bfloat16 would be rounded again after every token
        ours["mamba_ssm_cache_dtype"] = "float32"
    if sent := adapters.for_engine(model, config, device.dtype.itemsize):
        kinds = sorted({adapter.kind for adapter in sent})
        ours |= {"enable_lora": True, "max_lora_rank": adapters.engine_rank(config.lora), "lora_target_modules": kinds}
    ours |= replay.arguments(config)
    options = device.engine_options(model, kv_bytes, sequences, config.rollout.gpu_memory_utilization)
    limits = device.engine_limits(config, layout.replicas, length, Footprint.of(model, layout, device.dtype.itemsize))
    return ours | options | limits | config.rollout.vllm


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


def _positions(config: Config, model: Architecture) -> int | None:
    """Return the `max_position_embeddings` that vLLM needs, or None if that of config.json will do."""
    wanted = positions.override(config, model)
    # vLLM multiplies it by the factor of a linear RoPE, even by one below 1.
    factor = min((each.rope.options["factor"] for each in model.attention if each.rope.kind == "linear"), default=1)
    return math.ceil((wanted or model.max_positions) / factor) if factor < 1 else wanted


def _whole_config(tied: bool, length: int | None, ignored: Sequence[str], config: Any) -> Any:
    text = config.get_text_config()
    for each in (config, text):
        vars(each).pop("quantization_config", None)
        each.tie_word_embeddings = tied
        each.head_dtype = LOGITS_DTYPE
    for field in ignored:
        if not hasattr(type(text), field):
            vars(text).pop(field, None)
    if length:
        text.max_position_embeddings = length
    return config


def _vision_config(
    rope: Rope, fields: dict[str, Any], tied: bool, length: int | None, ignored: Sequence[str], config: Any
) -> Any:
    # transformers needs neither field to interleave the axes, but vLLM needs both. It first passes an empty config.
    if rope.alternating and hasattr(config, "text_config"):
        config.text_config.rope_parameters |= {"mrope_section": list(rope.sections), "mrope_interleaved": True}
    _whole_config(tied, length, ignored, config).get_text_config().update(fields)
    return config


def _text_config(
    name: str, fields: dict[str, Any], tied: bool, length: int | None, ignored: Sequence[str], config: Any
) -> Any:
    text = _whole_config(tied, length, ignored, config.get_text_config())
    # DeepSeek's router would otherwise round its scores to bfloat16, and choose other experts than the trainer's.
    text.update({"architectures": [name], "moe_router_dtype": "float32"} | fields)
    return text
