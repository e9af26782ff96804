"""The accumulation of a linear layer's weight gradient."""

from torch import Tensor


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to the float32 tensor `total`, as autograd and Megatron's DDP hook do between them."""
    total.add_(left @ right)
