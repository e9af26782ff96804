"""The device for NVIDIA GPUs."""

import os
from collections.abc import Callable
from typing import Any

import torch

from trainer.config import Config, Rollout
from trainer.config.budgets import GPU_TOKENS, engine_batch
from trainer.core import allocator
from trainer.core.errors import UserError
from trainer.devices import flash4, numa
from trainer.devices.base import Device
from trainer.devices.kernels import Kernels
from trainer.models import Architecture
from trainer.models.architecture import Attention
from trainer.models.footprint import Footprint

# Dense bfloat16 FLOPs per second, by the driver's name for the GPU.
RATINGS = {"NVIDIA H100 80GB HBM3": 989e12, "NVIDIA H200": 989e12, "NVIDIA GB200": 2500e12, "NVIDIA B200": 2250e12}
RATINGS |= {f"NVIDIA GH200 {memory}": 989e12 for memory in ("120GB", "480GB", "144G HBM3e")}


def _stop_rounding_pinned_buffers() -> None:
    """Give large pinned buffers their exact size. torch would round each up to a power of two, which can double it."""
    if torch.__version__ >= "2.14":  # earlier versions refuse the option
        torch._C._accelerator_setAllocatorSettings(allocator.set_default("pinned_max_round_threshold_mb:64"))


def _pci_address(index: int) -> str:
    gpu: Any = torch.cuda.get_device_properties(index)  # torch's stubs lack the PCI fields
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"


class Cuda(Device):
    """One NVIDIA GPU. Creating it makes the GPU current, and binds the rank to the CPUs near it."""

    backend = "nccl"
    micro_batch_tokens = GPU_TOKENS
    fuses = overlaps_collectives = True

    def __init__(self, local_rank: int, dtype: str) -> None:
        if dtype == "float32":
            raise UserError("model.dtype=float32: flash attention on a GPU needs half precision; use auto or bfloat16")
        allocator.check(os.environ)  # cluster.setup or an image may set options that the launcher did not see
        if not torch.cuda.is_available():
            raise UserError(
                "cluster.device=cuda: torch finds no usable GPU on this node; check the partition and that the "
                f"driver supports CUDA {torch.version.cuda}, or set cluster.device=cpu"
            )
        if local_rank >= torch.cuda.device_count():
            raise UserError(
                f"cluster.gpus_per_node: local rank {local_rank} sees only {torch.cuda.device_count()} GPU(s); every "
                "task must see all its node's GPUs, so remove any --gpus-per-task or --gpu-bind option"
            )
        self.kernels = Kernels()
        _stop_rounding_pinned_buffers()
        self.torch_device = torch.device("cuda", local_rank)
        self.dtype = torch.bfloat16
        torch.cuda.set_device(self.torch_device)
        gpu = torch.cuda.get_device_properties(self.torch_device)
        self.description = gpu.name
        if gpu.major in flash4.MAJORS:
            self.load_flash = flash4.load
        if gpu.name in RATINGS:
            self.flops_per_second = RATINGS[gpu.name]
        local_ranks = min(int(os.environ.get("LOCAL_WORLD_SIZE", torch.cuda.device_count())), torch.cuda.device_count())
        numa.bind([_pci_address(index) for index in range(max(local_ranks, local_rank + 1))], local_rank)

    def flash_suits(self, attention: Attention) -> bool:
        return flash4.suits(attention, self._major)

    def choose_kernels(self, model: Architecture, rollout: Rollout, first_problem: Callable[[str], str]) -> str:
        latent = model.attention[0].latent is not None
        return self.kernels.choose(rollout.vllm, rollout.tp, self._major, latent, first_problem)

    def engine_limits(
        self, config: Config, replicas: int, length: int, footprint: Footprint | None = None
    ) -> dict[str, Any]:
        allocator.check_all_reduce(os.environ, config.rollout.tp, config.rollout.vllm)
        tokens, sequences = engine_batch(config, replicas, length)
        if footprint and "max_num_seqs" not in config.rollout.vllm:
            memory = torch.cuda.get_device_properties(self.torch_device).total_memory
            sequences = min(sequences, footprint.most_sequences(config.rollout.gpu_memory_utilization * memory))
        return {
            "max_num_batched_tokens": tokens,
            "max_num_seqs": sequences,
            # On an H100, vLLM's own decode graphs would end at 512 sequences.
            "compilation_config": {"max_decode_cudagraph_capture_requests": sequences},
            "disable_custom_all_reduce": allocator.expandable(os.environ),
        }

    @property
    def _major(self) -> int:
        return torch.cuda.get_device_properties(self.torch_device).major

    def engine_options(
        self, model: Architecture, kv_bytes_per_sequence: int, sequences: int, utilization: float
    ) -> dict[str, Any]:
        options: dict[str, Any] = {"enable_sleep_mode": True, "gpu_memory_utilization": utilization}
        if model.experts:
            # FlashInfer's back ends pad the experts, which gpt-oss's loader cannot handle, and repack them at each
            # load.
            options["moe_backend"] = "triton"
        if model.recurrent or not model.has_family:
            # vLLM would choose FlashInfer's kernel for a Gated DeltaNet's prompts, even where FlashInfer is hidden.
            options["gdn_prefill_backend"] = "triton"
        if model.attention[0].sinks and self._major >= 10:
            # With attention sinks on Blackwell, only the Triton back end is known to agree with a trainer.
            options["attention_backend"] = "TRITON_ATTN"
        return options

    def host_buffer(self, like: torch.Tensor) -> torch.Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True)

    def staged(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.host_buffer(tensor).copy_(tensor)  # torch reuses the buffer only after the upload has ended

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def release(self) -> None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def used_bytes(self) -> int:
        # Ask the driver, because torch's own count still includes the memory that vLLM has freed by sleeping.
        free, total = torch.cuda.mem_get_info()
        return total - free
