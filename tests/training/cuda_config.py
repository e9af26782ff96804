"""`python -m tests.training.cuda_config MAJOR CONFIG...`: vLLM's CUDA platform takes our arguments for a made-up GPU.

It prints what vLLM resolved them to, and how a hand-over left its layers. No kernel runs. A process has one platform,
so this needs its own.
"""

import enum
import json
import os
import sys
import types
from pathlib import Path
from unittest import mock

import torch

from trainer import settings
from trainer.devices import cuda

RANK, RANKS = 29, 32  # on nodes of 4 GPUs


def made_up_gpu(major):
    address = {"pci_domain_id": 0, "pci_bus_id": 0x1B, "pci_device_id": 0}
    return types.SimpleNamespace(
        name="Made-up", major=major, minor=0, total_memory=80 << 30, multi_processor_count=132, **address
    )


class OnTheHost(torch.overrides.TorchFunctionMode):
    """Blackwell's back ends make their workspaces on the GPU by name."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        on_gpu = str((kwargs or {}).get("device")).startswith("cuda")
        return function(*args, **(kwargs or {}) | ({"device": "cpu"} if on_gpu else {}))


def pretend():
    """A `Cuda` device, with the driver's answers made up."""
    gpu = made_up_gpu(9)
    answers = {"is_available": True, "device_count": 4, "set_device": None, "get_device_properties": gpu}
    fakes = {name: mock.create_autospec(getattr(torch.cuda, name), return_value=answers[name]) for name in answers}
    with mock.patch.multiple(torch.cuda, **fakes), mock.patch("os.sched_setaffinity"):
        return cuda.Cuda(1, "auto"), fakes


def main(major, config_files):
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_RELOAD_MODE="direct")
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", RANK=str(RANK), LOCAL_RANK="1", WORLD_SIZE=str(RANKS))
    os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"  # a stream needs the driver
    os.environ["VLLM_HAS_FLASHINFER_CUBIN"] = "1"  # or vLLM asks NVIDIA's server whether it could download them
    for name in ("_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"):
        sys.modules[f"vllm.{name}"] = types.ModuleType(name)  # compiled kernels, which need the driver
    for name in ("cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8"):
        setattr(torch.ops._C, name, lambda capability: False)
    torch.ops._C.silu_and_mul = torch.ops._C.gelu_tanh_and_mul = None
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    class Platform(NonNvmlCudaPlatform):
        get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(major, 0))
        get_device_name = classmethod(lambda cls, device_id=0: "Made-up")
        get_device_total_memory = classmethod(lambda cls, device_id=0: 80 << 30)
        device_count = classmethod(lambda cls: 4)
        import_kernels = classmethod(lambda cls: None)
        is_cumem_allocator_available = classmethod(lambda cls: True)

    vllm.platforms.current_platform = Platform()
    device, _ = pretend()
    with mock.patch("torch.cuda.get_device_properties", return_value=made_up_gpu(major)):
        print(json.dumps([examine(Path(file), device) for file in config_files]))


def examine(config_file, device):
    from vllm import EngineArgs
    from vllm.config.utils import hash_config

    from trainer.parallel import RolloutLayout
    from trainer.pretrained import Pretrained
    from trainer.rollout.engine import engine_arguments, register

    config, _ = settings.load(config_file)
    base = Pretrained(Path(config.model.path), "")
    layout = RolloutLayout.of(config, base.architecture, RANKS)
    register(base.architecture.name)
    resolved = EngineArgs(**engine_arguments(config, base, device, layout)).create_engine_config()
    hash_config(resolved)  # names the cache of compiled graphs, and refuses values that it cannot describe
    parallel = resolved.parallel_config
    return {
        "device": resolved.device_config.device_type,
        "dtype": str(resolved.model_config.dtype),
        "sleeps": resolved.model_config.enable_sleep_mode,
        "graphs": bool(resolved.compilation_config.cudagraph_mode),
        "utilization": resolved.cache_config.gpu_memory_utilization,
        "executor": parallel.distributed_executor_backend,
        "model": resolved.model_config.architecture,
        "quantization": resolved.model_config.quantization,
        "layout": [parallel.world_size, parallel.data_parallel_size, parallel.enable_expert_parallel],
    } | reload(resolved, base, layout)


def reload(resolved, base, layout):
    """Build this rank's layers as for the GPU but in host memory, lose their weights, and hand them over."""
    from vllm.config import CompilationMode, set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.model_executor.model_loader import get_model
    from vllm.model_executor.model_loader.reload.inplace import reload_weights

    def group(size):
        place = {"world_size": size, "rank_in_group": RANK % size, "is_first_rank": True, "is_last_rank": True}
        return mock.Mock(**place, **{"device_group.size.return_value": size})

    def shares():
        for weight in base.architecture.weights:
            if (box := layout.share(weight, RANK)) is not None:
                tensor = torch.full(weight.shape, torch.nan, dtype=torch.float32 if weight.float32 else torch.bfloat16)
                tensor[box.index()] = base.stored.read(box)
                yield weight.name, tensor

    sizes = {"_TP": layout.tp, "_EP": layout.tp, "_PP": 1, "_DP": 1, "_PCP": 1, "_DCP": 1}
    resolved.load_config.device, resolved.compilation_config.mode = "cpu", CompilationMode.NONE
    with (
        mock.patch.multiple(parallel_state, **{name: group(size) for name, size in sizes.items()}),
        OnTheHost(),
        set_current_vllm_config(resolved),
    ):
        model = get_model(vllm_config=resolved)
        places = {name: (tensor.data_ptr(), tensor.stride()) for name, tensor in model.named_parameters()}
        for tensor in model.parameters():
            tensor.data.fill_(torch.nan)
        reload_weights(resolved, model, shares(), None, True)
    now = dict(model.named_parameters())
    methods = [getattr(module, "quant_method", None) for module in model.modules()]
    attention = [module.attn_backend for module in model.modules() if hasattr(module, "attn_backend")]
    return {
        "unwritten": [name for name in now if now[name].isnan().any()],
        # Captured CUDA graphs would go on reading the old place.
        "moved": [name for name in now if (now[name].data_ptr(), now[name].stride()) != places[name]],
        "float32": sorted({name.split(".")[-1] for name in now if now[name].dtype == torch.float32}),
        "experts": sorted({each.unquantized_backend.name for each in methods if hasattr(each, "unquantized_backend")}),
        "attention": sorted({each.name if isinstance(each, enum.Enum) else each.get_name() for each in attention}),
    }


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
