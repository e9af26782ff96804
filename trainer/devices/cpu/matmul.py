"""A CPU kernel for `torch.mm(..., out_dtype=...)`, which torch has only for CUDA."""

import functools

import torch
from torch import Tensor


def _mm(left: Tensor, right: Tensor, out_dtype: torch.dtype) -> Tensor:
    # Enforce what the CUDA kernel requires.
    assert left.dtype == right.dtype and out_dtype in (left.dtype, torch.float32)
    return torch.mm(left.to(out_dtype), right.to(out_dtype))


@functools.cache
def install() -> torch.library.Library:
    """Register the kernel. It stays registered while the returned library lives, and the cache keeps it alive."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("mm.dtype", _mm, "CPU")
    return library
