"""The devices that a rank can run on. No other package distinguishes CUDA from CPU."""

import contextlib
import os
import sys
from collections.abc import Iterator

from trainer.config.engines import MAX_STOP_STRINGS
from trainer.devices import noise
from trainer.devices.base import Device

__all__ = ["Device", "hide_packages", "revealed", "select"]

# The engines use these packages whenever they are installed, as they are in NGC's images. vLLM would import Ray.
# Megatron-Core would replace torch's AdamW with one whose step count our checkpoints do not store, and which cannot run
# on the host. transformers would use flash-linear-attention's kernels, autotuned and unchecked, and takes seconds to
# import them even on a CPU.
HIDDEN_PACKAGES = (
    "ray",
    "transformer_engine",
    "transformer_engine_torch",
    "apex",
    "amp_C",
    "fused_weight_gradient_mlp_cuda",
    "fla",
)


def hide_packages() -> None:
    """Make an import of any of `HIDDEN_PACKAGES` raise ImportError."""
    for name in HIDDEN_PACKAGES:
        sys.modules[name] = None  # type: ignore[assignment]


@contextlib.contextmanager
def revealed(name: str) -> Iterator[None]:
    """Let a hidden package be imported for a while. The modules inside it that are imported then stay usable."""
    sys.modules.pop(name, None)
    try:
        yield
    finally:
        hide_packages()


def select(kind: str, dtype: str = "auto", local_rank: int = 0, threads: int = 1, generates: bool = True) -> Device:
    """Set up this process for `cuda`, `cpu` or `auto`, and return the device. Call it before importing an engine."""
    import torch

    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_RELOAD_MODE="direct")
    os.environ["VLLM_MAX_STOP_STRINGS"] = str(MAX_STOP_STRINGS)
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    hide_packages()
    noise.install()
    # By default torch uses all of the host's CPUs, which the node's ranks share. OMP_NUM_THREADS may ask for fewer.
    asked = os.environ.get("OMP_NUM_THREADS", "")
    torch.set_num_threads(min(threads, int(asked)) if asked.isdigit() and int(asked) else threads)
    if kind == "cuda" or (kind == "auto" and torch.cuda.is_available()):
        from trainer.devices.cuda import Cuda

        return Cuda(local_rank, dtype)
    from trainer.devices.cpu import Cpu

    return Cpu(dtype, generates)
