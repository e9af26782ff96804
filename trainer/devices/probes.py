"""The doctor's checks of a device. Unlike a `Device`, a probe imports no engine and can start without a GPU."""

import ctypes
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from trainer.devices import compilers, kernels
from trainer.records.findings import Finding, failed, not_applicable, passed

GIB, MIB = 1 << 30, 1 << 20


@dataclass(frozen=True)
class Memory:
    """A rank's memory use at one moment, in bytes."""

    used: int  # as the driver counts it
    reserved: int  # as torch counts it; vLLM's sleep does not change this
    trainer: int  # in the trainer's weights, gradients and optimizer state


class CpuProbe:
    """The checks for CPU ranks, most of which do not apply."""

    backend = "gloo"
    device = torch.device("cpu")
    message_bytes = 16 * MIB
    min_bandwidth = 0.0
    min_nvlink_bandwidth = 0.0

    def driver(self) -> Finding:
        return not_applicable("CPU ranks use no driver")

    def compiler(self, engine_options: Mapping[str, Any] | None = None) -> Finding:
        return not_applicable("nothing is compiled on CPU")

    def kernels(self, device: Any) -> Finding:
        return not_applicable("on CPU there is only one set of kernels")

    def gpus(self, local_ranks: int, share: float) -> Finding:
        return not_applicable("these ranks run on CPU")

    def reserved_bytes(self) -> int:
        return 0

    def taken_bytes(self) -> int:
        """Return the device memory in use. The doctor calls this before the engines start."""
        return 0

    def sleep(self, taken: int, generating: Memory, training: Memory) -> Finding:
        return not_applicable("vLLM frees nothing when it sleeps on CPU")

    def offload(self, generating: Memory, training: Memory) -> Finding:
        return not_applicable("on CPU the trainer's state only moves within the host's memory")


class CudaProbe:
    """The checks for one NVIDIA GPU."""

    backend = "nccl"
    message_bytes = 256 * MIB
    min_bandwidth = 5e9  # above what NCCL gets from TCP sockets, and below PCIe 4 or one InfiniBand link
    min_nvlink_bandwidth = 200e9  # what all four 400 Gb/s links of a GB200 node carry; a GPU's NVLink has 900 GB/s

    def __init__(self, local_rank: int) -> None:
        self.device = torch.device("cuda", local_rank)

    def driver(self) -> Finding:
        """Check that the NVIDIA driver supports torch's CUDA version."""
        needed, version = int(str(torch.version.cuda or 0).partition(".")[0]), ctypes.c_int()
        if not needed:
            return failed(
                "this torch is built without CUDA", "install slurm-rl's `train` extra, which has a CUDA build"
            )
        try:
            library = ctypes.CDLL("libcuda.so.1")
        except OSError:
            return failed("there is no NVIDIA driver", "choose a cluster.partition with GPUs, or cluster.device=cpu")
        library.cuDriverGetVersion(ctypes.byref(version))
        major, minor = version.value // 1000, version.value % 1000 // 10
        if major < needed:
            return failed(
                f"the driver is for CUDA {major}.{minor}, and torch needs {needed}",
                "ask for a newer driver, or put NVIDIA's cuda-compat libraries on LD_LIBRARY_PATH",
            )
        return passed(f"CUDA {major}.{minor}")

    def compiler(self, engine_options: Mapping[str, Any] | None = None) -> Finding:
        """Check Triton's compiler, and FlashInfer's too if the settings ask for kernels that it would have to build."""
        for_triton = compilers.check()
        request = kernels.first_request(engine_options or {}, os.environ)
        if for_triton.verdict == "fail" or not request or kernels.has_prebuilt_kernels():
            return for_triton
        for_flashinfer = compilers.check_nvcc(f"remove {request}, or {kernels.INSTALL_PREBUILT}")
        if for_flashinfer.verdict == "fail":
            return for_flashinfer
        return passed(f"{for_triton.text}, and {for_flashinfer.text}")

    def kernels(self, device: Any) -> Finding:
        """Report which kernels the job's device has chosen for vLLM, and what is missing for faster ones."""
        if device.kernels.flashinfer:
            return passed("FlashInfer's kernels load on every rank, and vLLM may use them")
        if kernels.has_prebuilt_kernels():
            return failed(
                "FlashInfer's prebuilt kernels are installed but cannot be used, so vLLM runs without them",
                f"see the notice in the log, and {kernels.INSTALL_PREBUILT} again, for every node",
            )
        return passed(
            "vLLM uses its own kernels and Triton's, which need neither nvcc nor a network; FlashInfer's can be faster "
            f"and need {' and '.join(kernels.PREBUILT_PACKAGES)}: {kernels.INSTALL_PREBUILT}"
        )

    def gpus(self, local_ranks: int, share: float) -> Finding:
        """Check that each rank has a GPU, and that ours is recent, computes correctly and has `share` free."""
        if (count := torch.cuda.device_count()) < local_ranks:
            return failed(
                f"a rank sees {count} GPU(s) on a node with {local_ranks} rank(s)",
                "check cluster.partition, cluster.gres and cluster.gpus_per_node",
            )
        torch.cuda.set_device(self.device)
        name = torch.cuda.get_device_name(self.device)
        if torch.cuda.get_device_capability(self.device) < (8, 0):
            return failed(f"{name} has no bfloat16 flash attention", "use Ampere or later")
        free, total = torch.cuda.mem_get_info(self.device)
        if free < share * total:
            return failed(
                f"GPU {self.device.index} has {free / GIB:.1f} of {total / GIB:.1f} GiB free",
                f"end its other processes, or lower rollout.gpu_memory_utilization={share}",
            )
        if not multiplies_correctly(self.device):
            return failed(
                f"GPU {self.device.index} gives a wrong matrix product", "report the node to its admins, and exclude it"
            )
        return passed(f"{count} x {name} per node, {total / GIB:.0f} GiB each")

    def reserved_bytes(self) -> int:
        """Return the memory that torch's allocator holds after emptying its cache."""
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(self.device)

    def taken_bytes(self) -> int:
        """Return the device memory in use. The doctor calls this before the engines start."""
        free, total = torch.cuda.mem_get_info(self.device)
        return total - free

    def pooled_bytes(self) -> int:
        """Return the memory in the pool that vLLM's sleep frees."""
        from vllm.device_allocator.cumem import CuMemAllocator

        return CuMemAllocator.get_instance().get_current_usage()

    def sleep(self, taken: int, generating: Memory, training: Memory) -> Finding:
        """Check that vLLM frees its memory when it sleeps. `taken` was in use before the engines started."""
        awake, asleep = (moment.used - moment.trainer - taken for moment in (generating, training))
        remedy = "unset PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF, and check rollout.vllm.*"
        if not self.pooled_bytes():  # a tiny model's weights are too small to measure next to the KV cache
            return failed("vLLM's weights are outside the pool that sleep frees", remedy)
        text = f"vLLM holds {awake / GIB:.1f} GiB awake and {asleep / GIB:.1f} GiB asleep"
        # CUDA graphs, kernels and NCCL's buffers stay on the GPU.
        return passed(text) if asleep < awake / 2 else failed(text, remedy)

    def offload(self, generating: Memory, training: Memory) -> Finding:
        """Check that offloading the trainer returns its memory to the driver."""
        freed = training.reserved - generating.reserved
        text = f"the driver gets back {freed / MIB:.0f} MiB of the trainer's {training.trainer / MIB:.0f} MiB"
        # Small tensors share allocator segments with tensors that stay, so not everything is freed.
        if freed < training.trainer / 2:
            return failed(text, "unset PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF, and check train.megatron.*")
        return passed(text)


def multiplies_correctly(device: torch.device) -> bool:
    """Return whether a matrix product on the device is exact, as sums of 256 zeros and ones are in bfloat16."""
    matrix = torch.randint(2, (256, 256), generator=torch.Generator().manual_seed(0)).float()
    on_device = matrix.to(device, torch.bfloat16)
    return torch.equal((on_device @ on_device).float().cpu(), matrix @ matrix)


type Probe = CpuProbe | CudaProbe


def select(kind: str, local_rank: int) -> Probe:
    """Return the probe for `cluster.device`."""
    return CudaProbe(local_rank) if kind == "cuda" else CpuProbe()
