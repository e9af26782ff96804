"""Enables vLLM's CPU platform, which its CUDA wheel includes without the compiled kernels."""

import functools
import mmap
import sys
from collections.abc import Callable
from typing import Any

import torch

from trainer.core.errors import MismatchError
from trainer.devices.cpu import matmul, vllm_attention, vllm_experts, vllm_kernels, vllm_recurrent, vllm_routes

FEW_ROWS = range(4, 129)
_caches: list[mmap.mmap] = []


def _cache(size: int, device: torch.device) -> torch.Tensor:
    """Allocate a KV cache of zeros that uses memory only where it is written."""
    _caches.append(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
    return torch.frombuffer(_caches[-1], dtype=torch.int8)


def _linear(layer: Any, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Apply a linear layer, with the weight on the left for small batches.

    BLAS repacks the right operand in every call, which is costly during decoding if that operand is the weight.
    """
    if matmul.suits_onednn(rows, weight.T):
        return rows @ weight.T if bias is None else (rows @ weight.T).add_(bias)
    if rows.dim() != 2 or len(rows) not in FEW_ROWS:
        return torch.nn.functional.linear(rows, weight, bias)
    output = (weight @ rows.T.contiguous()).T.contiguous()
    return output if bias is None else output.add_(bias)


def _add_lora(
    wrapper: Any, output: torch.Tensor, rows: torch.Tensor, downs: Any, ups: Any, scale: float, widths: Any, **_: Any
) -> None:
    """Add the one adapter to the rows of the requests that carry it. vLLM's own code copies it for every row."""
    if wrapper.no_lora:
        return
    carries = (wrapper.token_lora_indices == 0)[:, None]
    for part, down, up in zip(output.split(list(widths), -1), downs, ups, strict=True):
        part += (rows @ down[0, 0].T * scale * carries) @ up[0, 0].T


def _sleep(worker: Any, level: int = 1) -> None:
    """Free the KV cache and fill the weights with NaN, so that an incomplete weight sync is caught as on a GPU.

    The parameters include what vLLM derives from the weights, such as MLA's absorbed matrices.
    """
    for parameter in worker.get_model().parameters():
        parameter.data.fill_(torch.nan)
    for cache in _caches:
        cache.madvise(mmap.MADV_DONTNEED)


def _wake_up(worker: Any, tags: list[str] | None = None) -> None:
    if tags is None or "kv_cache" in tags:
        for name, parameter in worker.get_model().named_parameters():
            if parameter.sum().isnan():
                raise MismatchError(f"the weight sync did not write vLLM's {name}, or the trained weights contain NaN")


def _load_model(worker: Any, original: Callable[..., None], *arguments: Any, **options: Any) -> None:
    """Build the model. Qwen3-VL's tower would use Triton wherever it is installed, and only such a run imports it."""
    if tower := sys.modules.get("vllm.model_executor.models.qwen3_vl"):
        vars(tower)["HAS_TRITON"] = False
    original(worker, *arguments, **options)


def _gelu_new(out: torch.Tensor, x: torch.Tensor) -> None:
    out.copy_(torch.nn.functional.gelu(x, approximate="tanh"))


@functools.cache
def install() -> torch.library.Library:
    """Patch vLLM to run on the CPU. Call this before vLLM is imported."""
    assert "vllm" not in sys.modules, "select the device before importing vLLM"
    library = torch.library.Library("_C", "FRAGMENT")
    library.define("init_cpu_memory_env(int[] nodes) -> ()")
    library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
    library.define("gelu_new(Tensor(a!) out, Tensor x) -> ()")
    library.impl("gelu_new", _gelu_new, "CPU")
    vars(torch.cpu)["_is_amx_tile_supported"] = lambda: False  # vLLM would choose compiled kernels for bfloat16

    from vllm.platforms.cpu import CpuPlatform
    from vllm.platforms.interface import CpuArchEnum

    # An unknown architecture, and no Triton even beside a GPU, select the runner that is written in plain torch.
    CpuPlatform.get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)
    CpuPlatform.import_kernels = classmethod(lambda cls: None)
    CpuPlatform.uses_standalone_cpu_model_runner = classmethod(lambda cls: True)

    from vllm import _cpu_ops
    from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
    from vllm.model_executor.layers import utils as layer_utils
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm.v1.worker import utils as worker_utils
    from vllm.v1.worker.cpu_worker import CPUWorker

    for name, kernel in (vllm_kernels.KERNELS | vllm_attention.KERNELS).items():
        assert hasattr(_cpu_ops, name), name
        setattr(_cpu_ops, name, kernel)
    # Use the GPU's block size. Responses share their prompt only in full blocks, and vLLM's CPU kernels would want 32.
    CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(lambda *_: [16])
    topk_topp_sampler.HAS_TRITON = False
    RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
    CPUUnquantizedExperts.apply = vllm_experts.apply
    CPUUnquantizedExperts.output_alignment = 1
    CPUUnquantizedExperts.process_weights_after_loading = lambda experts, layer: None
    layer_utils.cpu_unquantized_gemm, worker_utils._allocate_kv_cache_buffer = _linear, _cache
    PunicaWrapperCPU.add_lora_linear = _add_lora
    CPUWorker.sleep, CPUWorker.wake_up = _sleep, _wake_up
    CPUWorker.load_model = functools.partialmethod(_load_model, CPUWorker.load_model)
    vllm_recurrent.install()
    vllm_routes.install()
    return library
