"""`python -m tests.training.cuda_config CONFIG MAJOR`: vLLM's CUDA platform validates our arguments for a made-up GPU.

It prints what vLLM resolved them to. A process has one platform, so this needs its own.
"""

import json
import os
import sys
import types
from pathlib import Path
from unittest import mock

import torch

from trainer import settings
from trainer.devices import cuda


def pretend():
    """A `Cuda` device, with the driver's answers made up."""
    gpu = types.SimpleNamespace(
        name="Made-up", pci_domain_id=0, pci_bus_id=0x1B, pci_device_id=0, total_memory=80 << 30
    )
    answers = {"is_available": True, "device_count": 4, "set_device": None, "get_device_properties": gpu}
    fakes = {name: mock.create_autospec(getattr(torch.cuda, name), return_value=answers[name]) for name in answers}
    with mock.patch.multiple(torch.cuda, **fakes), mock.patch("os.sched_setaffinity"):
        return cuda.Cuda(1, "auto"), fakes


def main(config_file, major):
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_RELOAD_MODE="direct")
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", RANK="1", LOCAL_RANK="1", WORLD_SIZE="4")
    for name in ("_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"):
        sys.modules[f"vllm.{name}"] = types.ModuleType(name)  # compiled kernels, which need the driver
    for name in ("cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8"):
        setattr(torch.ops._C, name, lambda capability: False)
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    class Platform(NonNvmlCudaPlatform):
        get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(major, 0))
        get_device_name = classmethod(lambda cls, device_id=0: "Made-up")
        get_device_total_memory = classmethod(lambda cls, device_id=0: 80 << 30)
        import_kernels = classmethod(lambda cls: None)
        is_cumem_allocator_available = classmethod(lambda cls: True)

    vllm.platforms.current_platform = Platform()
    from vllm import EngineArgs, ModelRegistry

    from trainer.pretrained import Pretrained
    from trainer.rollout.engine import engine_arguments

    config, _ = settings.load(config_file)
    base = Pretrained(Path(config.model.path), "")
    name = base.architecture.name
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    resolved = EngineArgs(**engine_arguments(config, base, pretend()[0], 4)).create_engine_config()
    summary = {
        "device": resolved.device_config.device_type,
        "dtype": str(resolved.model_config.dtype),
        "sleeps": resolved.model_config.enable_sleep_mode,
        "graphs": bool(resolved.compilation_config.cudagraph_mode),
        "utilization": resolved.cache_config.gpu_memory_utilization,
        "executor": resolved.parallel_config.distributed_executor_backend,
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
