"""Gathers rows by an index, and sums them back in float32 and in a fixed order.

On a GPU, `index_add_`, `scatter_add_` and the backward pass of `index_select` add with atomics in the tensor's own
precision. In bfloat16 they round after every addition, and in an order that changes from one call to the next.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Map = Callable[[Tensor], Tensor]


def gather_rows(values: Tensor, index: Tensor) -> Tensor:
    """Return `values[index]`. The gradient of a row that is taken several times is summed as in `sum_rows`."""
    count = len(values)
    return with_backward(values, lambda rows: rows.index_select(0, index), lambda grad: _sum(grad, index, count))


def sum_rows(values: Tensor, index: Tensor, count: int) -> Tensor:
    """Return `count` rows, of which row `n` is the sum of `values[index == n]`, rounded once."""
    return with_backward(values, lambda rows: _sum(rows, index, count), lambda grad: grad.index_select(0, index))


def with_backward(values: Tensor, forward: Map, backward: Map) -> Tensor:
    """Return `forward(values)`, and have autograd call `backward` on its gradient. No activation is saved."""
    return _WithBackward.apply(values, forward, backward)


def _sum(values: Tensor, index: Tensor, count: int) -> Tensor:
    if not len(index):
        return values.new_zeros(count, *values.shape[1:])
    # On both devices, `embedding_bag` adds the rows of each bag one after the other into a float32 accumulator.
    targets, order = index.sort(stable=True)
    starts = torch.searchsorted(targets, torch.arange(count, device=index.device))
    return F.embedding_bag(order, values.detach().flatten(1), starts, mode="sum").unflatten(1, values.shape[1:])


class _WithBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, forward: Map, backward: Map) -> Tensor:
        context.backward_map = backward
        return forward(values)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Any:
        return context.backward_map(grads[0]), None, None
