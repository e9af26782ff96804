"""Silences the engines' warnings about choices that the trainer makes on purpose, so that other warnings stand out."""

import contextlib
import functools
import logging
import warnings
from collections.abc import Iterator

WARNINGS = (
    "(Transformer Engine|Apex|absl.logging).* not installed",
    "Sparse CSR tensor support is in beta",
    "full scope is deprecated",
    "MimoModelConfig is experimental",
    "torch.distributed.(reduce_scatter_tensor|all_gather_into_tensor)` is deprecated",
)
LOGGED = {
    # VLLM is given token ids, and no tokenizer.
    "vllm.renderers.base": ("Chat template warmup failed", "Using None for"),
    "vllm.engine.arg_utils": ("The global random seed is set",),
    "vllm.config.vllm": ("Enforce eager set", "Inductor compilation was disabled"),
    # This warning lists tensors that vLLM derives itself, and misses the parts of a fused parameter. The weight sync
    # does its own check for completeness.
    "vllm.model_executor.model_loader.reload.inplace": ("Following weights were not loaded",),
    "vllm.lora.worker_manager": ("Loading LoRA from tensors is a private",),  # vLLM's version is pinned
    "vllm.lora.model_manager": ("Regarding %s, no matching PunicaWrapper",),  # a vision encoder has no adapters
    "vllm.v1.engine.input_processor": ("vLLM has deprecated support for supporting different",),
    "vllm.platforms.cpu": ("Reset SSM cache type", "CPU backend prefers block_size"),
    "vllm.utils.flashinfer": ("FlashInfer kernels are disabled",),  # no CPU rank needs them, and GPU ranks check first
    "torch.utils.cpp_extension": ("No CUDA runtime is found",),
    "vllm.v1.worker.cpu_worker": ("%s is not found in LD_PRELOAD", "CPU backend doesn't allow"),
    "transformers.integrations.hub_kernels": ("`chunk_gated_delta_rule` is falling back",),  # it is our reference
    "fla.utils.env": ("Detected NVIDIA",),  # it recommends a Triton that torch does not bring; its kernels are checked
    "megatron.core.models.gpt.gpt_model": ("GPTModel IS DEPRECATED",),
    "megatron.core.distributed.distributed_data_parallel": ("DistributedDataParallel: full_param_layout",),
}


def _wanted(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(LOGGED[record.name])


@functools.cache
def install() -> None:
    """Add the filters to Python's warnings and to the engines' loggers."""
    for pattern in WARNINGS:
        warnings.filterwarnings("ignore", message=f".*{pattern}")
    for name in LOGGED:
        logging.getLogger(name).addFilter(_wanted)


@contextlib.contextmanager
def compiling_for_training() -> Iterator[None]:
    """Keep vLLM from reporting the trainer's kernels as compiled "during inference". It watches the whole process."""
    logger = logging.getLogger("vllm.utils.jit_monitor")
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before
