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
Sum = Callable[[Tensor, Tensor, int, torch.dtype], Tensor]


def sum_by_index(values: Tensor, index: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """Return `count` rows in `dtype`, of which row `n` is the sum of `values[index == n]`. It has no gradient."""
    if not len(index):
        return values.new_zeros(count, *values.shape[1:], dtype=dtype)
    # On both devices, `embedding_bag` adds the rows of each bag one after the other into a float32 accumulator.
    order, starts = bags(index, count)
    sums = F.embedding_bag(order, values.detach().flatten(1).to(dtype), starts, mode="sum")
    return sums.unflatten(1, values.shape[1:])


def bags(index: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the stable order that sorts `index`, and the place in it where each number below `count` begins."""
    targets, order = index.sort(stable=True)
    return order, torch.searchsorted(targets, torch.arange(count, device=index.device))


def gather_rows(values: Tensor, index: Tensor, summed: Sum = sum_by_index) -> Tensor:
    """Return `values[index]`. The gradient of a row that is taken several times is summed as in `sum_rows`."""
    count = len(values)
    return with_backward(
        values, lambda rows: rows.index_select(0, index), lambda grad: summed(grad, index, count, grad.dtype)
    )


def sum_rows(values: Tensor, index: Tensor, count: int, summed: Sum = sum_by_index) -> Tensor:
    """Return `count` rows, of which row `n` is the sum of `values[index == n]`, rounded once."""
    return with_backward(
        values, lambda rows: summed(rows, index, count, rows.dtype), lambda grad: grad.index_select(0, index)
    )


def regrouping(sizes: Tensor, device: torch.device) -> tuple[Map, Map]:
    """Return the function that sorts rows on `device` by expert and then by sender, and the one that undoes it.

    The rows arrive sorted by sender and then by expert. `sizes` [senders, experts] counts them, and is on the host.
    """

    def transposed(rows: Tensor, sizes: Tensor) -> Tensor:
        runs, width = rows.split(sizes.flatten().tolist()), sizes.shape[1]
        return torch.cat([run for column in range(width) for run in runs[column::width]])

    return (lambda rows: transposed(rows, sizes)), (lambda rows: transposed(rows, sizes.T))


def with_backward(values: Tensor, forward: Map, backward: Map) -> Tensor:
    """Return `forward(values)`, and have autograd call `backward` on its gradient. No activation is saved."""
    return _WithBackward.apply(values, forward, backward)


class _WithBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, forward: Map, backward: Map) -> Tensor:
        context.backward_map = backward
        return forward(values)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Any:
        return context.backward_map(grads[0]), None, None
