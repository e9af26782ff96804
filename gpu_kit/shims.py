"""Lets the trainer run on torch 2.11. On the lock file's torch, nothing here applies."""

import functools
import inspect
from typing import Any


def install() -> list[str]:
    """Patch torch before the trainer's policy is imported, and return the names of the shims that were needed."""
    from torch.distributed.fsdp import FSDPModule
    from torch.nn.attention import varlen

    applied, attend = [], varlen.varlen_attn
    if "enable_gqa" not in inspect.signature(attend).parameters:
        # The flash kernel underneath takes fewer key heads than query heads without being told.
        @functools.wraps(attend)
        def without_flag(*arguments: Any, enable_gqa: bool = False, **options: Any) -> Any:
            return attend(*arguments, **options)

        varlen.varlen_attn = without_flag
        applied.append("varlen_attn(enable_gqa)")
    if not hasattr(FSDPModule, name := "set_reduce_scatter_unused_params"):
        # It keeps ranks in step when only some of them use a parameter, and the kit has one rank.
        setattr(FSDPModule, name, lambda *_: None)
        applied.append(name)
    return applied
