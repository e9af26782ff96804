"""CPU kernels for `torch.mm` and `torch.addmm` with `out_dtype`, which torch has only for CUDA."""

import functools

import torch
from torch import Tensor


def _mm(left: Tensor, right: Tensor, out_dtype: torch.dtype) -> Tensor:
    # Enforce what the CUDA kernel requires.
    assert left.dtype == right.dtype and out_dtype in (left.dtype, torch.float32)
    return torch.mm(left.to(out_dtype), right.to(out_dtype))


def _mm_out(left: Tensor, right: Tensor, out_dtype: torch.dtype, *, out: Tensor) -> Tensor:
    assert out.dtype == out_dtype and out.shape == (len(left), right.shape[1])
    return out.copy_(_mm(left, right, out_dtype))


def _addmm_out(total: Tensor, left: Tensor, right: Tensor, out_dtype: torch.dtype, *, out: Tensor) -> Tensor:
    assert total.dtype in (left.dtype, out_dtype) and out.dtype == out_dtype
    return torch.add(total, _mm(left, right, out_dtype), out=out)


@functools.cache
def install() -> torch.library.Library:
    """Register the kernels. They stay registered while the returned library lives, and the cache keeps it alive."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("mm.dtype", _mm, "CPU")
    library.impl("mm.dtype_out", _mm_out, "CPU")
    library.impl("addmm.dtype_out", _addmm_out, "CPU")
    return library
