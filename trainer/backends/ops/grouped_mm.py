"""The linear layers of a mixture of experts, as grouped matrix products."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.backends.ops.indexing import with_backward


def grouped(rows: Tensor, matrices: Tensor, ends: Tensor, empty: Sequence[int] | None = None) -> Tensor:
    """Multiply each expert's `rows`, which end at `ends`, by its matrix in `matrices` [experts, inputs, outputs].

    `grouped_mm` writes the matrices' gradient into uninitialised memory, and some of its kernels skip an expert that
    has no rows, so the gradient of such an expert is set to zero here. A caller that knows on the host which experts
    are `empty` saves a pass over the full gradient.
    """
    if not len(rows):  # the parameter must still get a gradient, or its bucket is never reduced
        return rows @ matrices[0]

    def zero_empty(gradient: Tensor) -> Tensor:
        if empty is None:
            return gradient.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)
        if empty:
            torch._foreach_zero_([gradient[expert] for expert in empty])
        return gradient

    return F.grouped_mm(rows, with_backward(matrices, Tensor.detach, zero_empty), offs=ends)


def with_bias(rows: Tensor, biases: Tensor, ends: Tensor) -> Tensor:
    """Add to each row the bias of its expert. The biases' gradient is summed in float32, by a matrix product."""
    owners = torch.bucketize(torch.arange(len(rows), device=rows.device), ends, right=True)

    def sum_by_expert(gradient: Tensor) -> Tensor:
        owned = owners == torch.arange(len(ends), device=ends.device)[:, None]
        return torch.mm(owned.type_as(gradient), gradient, out_dtype=torch.float32).type_as(gradient)

    return (rows + with_backward(biases, lambda each: each.index_select(0, owners), sum_by_expert)).type_as(rows)
