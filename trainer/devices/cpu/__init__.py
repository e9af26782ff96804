"""The CPU device. It runs the same engines and code path as a GPU, with kernels written in plain torch."""

import os
from typing import Any

import psutil
import torch

from trainer.config.budgets import CPU_TOKENS
from trainer.devices.base import Device
from trainer.devices.cpu import attention, matmul, megatron_patches, vllm_patches
from trainer.models import Architecture

KV_CACHE_BYTES = 2 << 30


class Cpu(Device):
    """The CPU. Creating it installs the kernels and patches that the engines need to run there."""

    backend = "gloo"
    micro_batch_tokens = CPU_TOKENS

    def __init__(self, dtype: str, generates: bool) -> None:
        os.environ.update(VLLM_TARGET_DEVICE="cpu", TORCHDYNAMO_DISABLE="1")
        self.torch_device = torch.device("cpu")
        self.on_host = not os.environ.get("RL_CPU_OFFLOAD_COPIES")  # with it, an offload copies and frees, as on a GPU
        self.dtype = torch.bfloat16 if dtype == "bfloat16" else torch.float32
        self.description = f"CPU, {torch.get_num_threads()} thread(s)"
        self.fuses = os.environ.get("TRITON_INTERPRET") == "1"  # Triton's interpreter is slow, and meant for tests
        attention.install()
        matmul.install()
        if generates:  # only then, because this imports vLLM
            vllm_patches.install()
        megatron_patches.install()

    def engine_options(
        self, model: Architecture, kv_bytes_per_sequence: int, sequences: int, utilization: float
    ) -> dict[str, Any]:
        wanted = min(kv_bytes_per_sequence * (sequences + 1), KV_CACHE_BYTES)
        return {
            "enforce_eager": True,
            "block_size": 16,
            "kv_cache_memory_bytes": max(wanted, 2 * kv_bytes_per_sequence),
            "kernel_config": {"enable_jit_warmup": False},
        }

    def host_buffer(self, like: torch.Tensor) -> torch.Tensor:
        return torch.empty(like.shape, dtype=like.dtype)

    def synchronize(self) -> None:
        pass

    def release(self) -> None:
        pass

    def used_bytes(self) -> int:
        return psutil.Process().memory_info().rss
