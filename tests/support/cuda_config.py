"""`python -m tests.support.cuda_config MAJOR CONFIG...`: vLLM's CUDA platform takes our arguments for a made-up GPU.

It prints what vLLM resolved them to and which kernels it chose. For a model with weights it also prints how a weight
sync left the layers; the others are built on the meta device. Only the driver's answers are made up: the node has no
prebuilt FlashInfer, and any use of the network is refused and recorded. No kernel runs. A process has one platform,
so this needs its own.
"""

import contextlib
import enum
import importlib
import json
import os
import sys
import types
from pathlib import Path
from unittest import mock

import torch

from trainer import models, settings
from trainer.devices import cuda

RANK, RANKS = 29, 32  # on nodes of 4 GPUs
GIB_BY_MAJOR = {9: 80, 10: 185}
# What a GPU worker imports while it starts.
WORKER_MODULES = (
    "v1.worker.gpu_worker",
    "v1.worker.gpu.model_runner",
    "model_executor.warmup.kernel_warmup",
    "distributed.device_communicators.cuda_communicator",
    "distributed.device_communicators.custom_all_reduce",
    "distributed.device_communicators.flashinfer_pcie_ipc_all_reduce",
    "distributed.device_communicators.all2all",
)


def made_up_gpu(major):
    address = {"pci_domain_id": 0, "pci_bus_id": 0x1B, "pci_device_id": 0}
    memory = GIB_BY_MAJOR[major] << 30
    return types.SimpleNamespace(
        name="Made-up", major=major, minor=0, total_memory=memory, multi_processor_count=132, **address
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
    with mock.patch.multiple(torch.cuda, **fakes), mock.patch("os.sched_setaffinity") as fakes["affinity"]:
        return cuda.Cuda(1, "auto"), fakes


def refuse_the_network():
    tried = []

    def audit(event, arguments):
        if event == "socket.getaddrinfo" and arguments[0] not in (None, "127.0.0.1", "localhost"):
            tried.append(arguments[0])
            raise OSError("this node has no network")

    sys.addaudithook(audit)
    return tried


def main(major, config_files):
    tried = refuse_the_network()
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_RELOAD_MODE="direct")
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", RANK=str(RANK), LOCAL_RANK="1")
    os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"  # a stream needs the driver
    device, _ = pretend()  # before vLLM is imported, as in a rank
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
        get_device_total_memory = classmethod(lambda cls, device_id=0: GIB_BY_MAJOR[major] << 30)
        device_count = classmethod(lambda cls: 4)
        current_device = classmethod(lambda cls: torch.get_default_device())  # a Gated DeltaNet puts its norm there
        import_kernels = classmethod(lambda cls: None)
        is_cumem_allocator_available = classmethod(lambda cls: True)

    vllm.platforms.current_platform = Platform()
    with mock.patch("torch.cuda.get_device_properties", return_value=made_up_gpu(major)):
        engines = [examine(Path(file), device) for file in config_files]
        print(json.dumps({"engines": engines, "needs_nvcc": kernels_that_need_nvcc(), "network": tried}))


def kernels_that_need_nvcc():
    """Those that vLLM would use for any model, by the gates that its worker asks."""
    for name in WORKER_MODULES:
        importlib.import_module(f"vllm.{name}")
    with mock.patch.object(torch.ops, "_C"):  # the compile passes name kernels that load only beside a driver
        importlib.import_module("vllm.compilation.passes.pass_manager")
    from vllm import envs
    from vllm.distributed.device_communicators import flashinfer_all_reduce
    from vllm.utils.deep_gemm import is_deep_gemm_supported
    from vllm.utils.flashinfer import has_flashinfer
    from vllm.v1.sample.ops.topk_topp_sampler import flashinfer_sampler_supported

    gates = {
        "all-reduce": envs.VLLM_ALLREDUCE_USE_FLASHINFER and flashinfer_all_reduce.fi_ar_available,
        "sampler": flashinfer_sampler_supported(),
        "DeepGEMM": is_deep_gemm_supported(),
        "the rest of FlashInfer": has_flashinfer(),
    }
    return [name for name, used in gates.items() if used]


def examine(config_file, device):
    from vllm import EngineArgs
    from vllm.config.utils import hash_config

    from trainer.core import yamlio
    from trainer.models.parallel import RolloutLayout
    from trainer.rollout.vllm.engine import engine_arguments, register
    from trainer.weights.pretrained import Pretrained

    config, _ = settings.load(config_file)
    folder = Path(config.model.path)
    architecture = models.describe(folder / "config.json", "", images=config.model.sees)
    base = types.SimpleNamespace(folder=folder, architecture=architecture)
    if has_weights := any(folder.glob("*.safetensors")):
        base = Pretrained(folder, "", images=config.model.sees)
    layout = RolloutLayout.of(config, base.architecture, int(yamlio.load_file(config_file).get("gpus", RANKS)))
    os.environ.update(WORLD_SIZE=str(layout.ranks), RANK=str(RANK % layout.ranks))
    assert not device.choose_kernels(base.architecture, config.rollout, lambda problem: problem)
    register(base.architecture.name)
    resolved = EngineArgs(**engine_arguments(config, base, device, layout)).create_engine_config()
    hash_config(resolved)  # names the cache of compiled graphs, and refuses values that it cannot describe
    parallel, scheduler = resolved.parallel_config, resolved.scheduler_config
    found = {
        "device": resolved.device_config.device_type,
        "dtype": str(resolved.model_config.dtype),
        "sleeps": resolved.model_config.enable_sleep_mode,
        "graphs": bool(resolved.compilation_config.cudagraph_mode),
        "utilization": resolved.cache_config.gpu_memory_utilization,
        "executor": parallel.distributed_executor_backend,
        "model": resolved.model_config.architecture,
        "quantization": resolved.model_config.quantization,
        "layout": [parallel.world_size, parallel.data_parallel_size, parallel.enable_expert_parallel],
        "batch": [scheduler.max_num_batched_tokens, scheduler.max_num_seqs],
        "largest_decode_graph": max(resolved.compilation_config.decode_cudagraph_capture_request_sizes or [0]),
        "lora": resolved.lora_config and resolved.lora_config.max_lora_rank,
        "fused_all_reduce": resolved.compilation_config.pass_config.fuse_allreduce_rms,
    }
    with built(resolved, layout, has_weights) as model:
        found |= cache_of(resolved) if base.architecture.recurrent else {}
        return found | kernels_of(model, resolved) | (reload(resolved, model, base, layout) if has_weights else {})


@contextlib.contextmanager
def built(resolved, layout, has_weights):
    """This rank's layers as for the GPU, but in host memory or on the meta device."""
    from vllm.config import CompilationMode, set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.model_executor.model_loader import get_model
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    def group(size):
        place = {"world_size": size, "rank_in_group": RANK % size, "is_first_rank": True, "is_last_rank": True}
        return mock.Mock(**place, **{"device_group.size.return_value": size})

    sizes = {"_TP": layout.tp, "_EP": layout.tp, "_PP": 1, "_DP": 1, "_PCP": 1, "_DCP": 1}
    resolved.load_config.device, resolved.compilation_config.mode = "cpu", CompilationMode.NONE
    with (
        mock.patch.multiple(parallel_state, **{name: group(size) for name, size in sizes.items()}),
        mock.patch("vllm.utils.torch_utils._aux_stream", mock.Mock()),  # a Gated DeltaNet's second stream
        mock.patch("torch.cuda.Event"),
        OnTheHost(),
        set_current_vllm_config(resolved),
    ):
        if has_weights:
            model = get_model(vllm_config=resolved)
        else:
            with torch.device("meta"), set_default_torch_dtype(torch.bfloat16):
                model = initialize_model(resolved)
        yield model


def cache_of(resolved):
    """How vLLM lays out the cache of a model with recurrent layers, by the steps that its engine takes."""
    from vllm.platforms import current_platform
    from vllm.v1.core.kv_cache_planning import _get_kv_cache_groups_uniform_page_size
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

    current_platform.update_block_size_for_backend(resolved)
    layers = get_kv_cache_layer_configs(resolved)
    groups = _get_kv_cache_groups_uniform_page_size(layers)
    (page,) = {layer.spec.page_size_bytes for layer in layers.values()}
    size = max(len(group.layer_names) for group in groups)
    return {
        "prefix_cache": resolved.cache_config.enable_prefix_caching,
        "block": [resolved.cache_config.block_size, size],
        "sequence_bytes": page * size * sum(group.max_allocated_blocks_per_request(resolved) for group in groups),
    }


def kernels_of(model, resolved):
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    def of_modules(attribute):
        return [getattr(module, attribute) for module in model.modules() if getattr(module, attribute, None)]

    def workspace(moe):
        shapes = TritonExperts.workspace_shapes(
            TritonExperts,
            resolved.scheduler_config.max_num_batched_tokens,
            *(2 * moe.intermediate_size_per_partition, moe.hidden_dim, moe.experts_per_token),
            *(moe.num_experts, moe.num_local_experts, None, moe.activation),
        )
        return 2 * sum(torch.Size(shape).numel() for shape in shapes[:2])

    methods = [each for each in of_modules("quant_method") if hasattr(each, "unquantized_backend")]
    recurrent = [module for module in model.modules() if hasattr(module, "A_log")]
    attention = of_modules("attn_backend") + of_modules("prefill_backend")
    return {
        "experts": sorted({each.unquantized_backend.name for each in methods}),
        "expert_workspace": max(map(workspace, of_modules("moe_config")), default=0),
        "attention": sorted({each.name if isinstance(each, enum.Enum) else each.get_name() for each in attention}),
        "recurrent": sorted({f"{each.gdn_prefill_backend} {each.get_state_dtype()[1]}" for each in recurrent}),
        "flashinfer_norms": len(of_modules("use_flashinfer") + of_modules("use_fused_allreduce_norm")),
        "logits": [str(module.head_dtype) for module in model.modules() if isinstance(module, LogitsProcessor)],
    }


def reload(resolved, model, base, layout):
    """Lose the layers' weights, and sync them."""
    from vllm.model_executor.model_loader.reload.inplace import reload_weights

    def shares():
        for weight in base.architecture.weights:
            if regions := layout.shares(weight, RANK):
                tensor = torch.full(weight.shape, torch.nan, dtype=torch.float32 if weight.float32 else torch.bfloat16)
                for region in regions:
                    tensor[region.index()] = base.stored.read(region)
                yield base.architecture.published(weight.name) if base.architecture.tower else weight.name, tensor

    places = {name: (tensor.data_ptr(), tensor.stride()) for name, tensor in model.named_parameters()}
    for tensor in model.parameters():
        tensor.data.fill_(torch.nan)
    reload_weights(resolved, model, shares(), None, True)
    now = dict(model.named_parameters())
    return {
        "unwritten": [name for name in now if now[name].isnan().any()],
        # Captured CUDA graphs would go on reading the old place.
        "moved": [name for name in now if (now[name].data_ptr(), now[name].stride()) != places[name]],
        "float32": sorted({name.split(".")[-1] for name in now if now[name].dtype == torch.float32}),
    }


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
