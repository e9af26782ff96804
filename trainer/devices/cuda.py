"""NVIDIA GPUs."""

import os
from typing import Any

import torch

from trainer import allocator
from trainer.budgets import GPU_TOKENS
from trainer.devices import numa
from trainer.devices.base import Device
from trainer.errors import UserError
from trainer.models import Architecture

# Dense bfloat16 FLOPs a second, by the driver's name for the GPU.
RATINGS = {"NVIDIA H100 80GB HBM3": 989e12, "NVIDIA H200": 989e12, "NVIDIA GB200": 2500e12}


class Cuda(Device):
    backend = "nccl"
    micro_batch_tokens = GPU_TOKENS

    def __init__(self, local_rank: int, dtype: str) -> None:
        if dtype == "float32":
            raise UserError("model.dtype=float32: flash attention on a GPU needs half precision; use auto or bfloat16")
        allocator.check(os.environ)  # cluster.setup or an image may have set what the launcher did not see
        if not torch.cuda.is_available():
            raise UserError(
                "cluster.device=cuda: torch finds no usable GPU on this node; check the partition and that the "
                f"driver supports CUDA {torch.version.cuda}, or set cluster.device=cpu"
            )
        if local_rank >= torch.cuda.device_count():
            raise UserError(
                f"cluster.gpus_per_node: local rank {local_rank} sees only {torch.cuda.device_count()} GPU(s); every "
                "task must see all its node's GPUs, so drop any --gpus-per-task or --gpu-bind option"
            )
        self.torch_device = torch.device("cuda", local_rank)
        self.dtype = torch.bfloat16
        torch.cuda.set_device(self.torch_device)
        gpu: Any = torch.cuda.get_device_properties(self.torch_device)  # torch's stubs lack the PCI fields
        self.description = gpu.name
        if gpu.name in RATINGS:
            self.flops_per_second = RATINGS[gpu.name]
        address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", torch.cuda.device_count()))
        os.sched_setaffinity(0, numa.choose_cpus(address, local_rank, local_ranks, os.sched_getaffinity(0)))

    def engine_options(
        self, model: Architecture, kv_bytes_per_sequence: int, sequences: int, utilization: float
    ) -> dict[str, Any]:
        options: dict[str, Any] = {"enable_sleep_mode": True, "gpu_memory_utilization": utilization}
        if model.experts:
            # FlashInfer's back ends pad the experts, which gpt-oss's loader cannot fill, and repack them at each load.
            options["moe_backend"] = "triton"
        if model.attention[0].sinks and torch.cuda.get_device_properties(self.torch_device).major >= 10:
            # FlashInfer, the default from Blackwell on, takes sinks only through kernels that it must fetch or build.
            options["attention_backend"] = "TRITON_ATTN"
        return options

    def host_buffer(self, like: torch.Tensor) -> torch.Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True)

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def release(self) -> None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def used_bytes(self) -> int:
        # The driver's figure: torch's own still counts what vLLM has given back in its sleep.
        free, total = torch.cuda.mem_get_info()
        return total - free
