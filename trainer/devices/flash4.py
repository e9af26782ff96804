"""FlashAttention 4, from vLLM's wheel. It is written in the CuTe DSL, which compiles it without nvcc at first use."""

import importlib
import os
from typing import Any

from torch import Tensor

from trainer.devices.base import FlashKernel, Segments
from trainer.models.architecture import Attention

MAJORS = (9, 10)  # Hopper and Blackwell
# The longest sequence is only a bound. With one that fits into a tile or two, further kernels would be compiled.
MIN_LONGEST = 1024


def suits(attention: Attention, major: int) -> bool:
    """Hopper takes any head of up to 256. Above 128, Blackwell takes DeepSeek-V3's, and 256 without a window."""
    sizes = (attention.head_size, attention.latent.value_size if attention.latent else attention.head_size)
    return major != 10 or max(sizes) <= 128 or sizes == (192, 128) or (sizes == (256, 256) and not attention.window)


def load() -> FlashKernel:
    """Import the kernels. torch's own hook for them is not used, as it would replace the reference in the process."""
    # On Blackwell the backward pass would choose between two kernels by the batch, and only one would be checked.
    os.environ.setdefault("FLASH_ATTENTION_BWD_PACK_GQA", "0")
    interface = importlib.import_module("vllm.vllm_flash_attn.cute.interface")

    def forward(query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
        output, total, *_ = interface._flash_attn_fwd(query, key, value, return_lse=True, **_options(segments))
        return output, total.contiguous()

    def backward(
        grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, total: Tensor, segments: Segments
    ) -> tuple[Tensor, Tensor, Tensor]:
        return interface._flash_attn_bwd(
            query, key, value, output, grad, total.contiguous(), deterministic=True, **_options(segments)
        )

    return FlashKernel(forward, backward, takes_narrow_values=True)


def _options(segments: Segments) -> dict[str, Any]:
    longest, window = max(segments.longest, MIN_LONGEST), segments.window
    return {
        "cu_seqlens_q": segments.query_offsets,
        "cu_seqlens_k": segments.key_offsets,
        "max_seqlen_q": longest,
        "max_seqlen_k": longest,
        "softmax_scale": segments.scale,
        "causal": not window,
        "window_size_left": window - 1 if window else None,
        "window_size_right": 0 if window else None,
    }
