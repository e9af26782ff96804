"""A matrix product that adds into float32 as it writes its result."""

import torch
from torch import Tensor


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to the float32 tensor `total`, with no rounding and no tensor in between."""
    torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
