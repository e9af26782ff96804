"""The collectives of tensor parallelism, with their backward passes. They split and join the last axis."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.backends.ops.indexing import with_backward


def copy(replicated: Tensor, group: Any) -> Tensor:
    """Return an input that all ranks have. Its gradient is summed over them."""
    return with_backward(replicated, Tensor.detach, lambda gradient: _sum(gradient, group))


def reduce(partial: Tensor, group: Any) -> Tensor:
    """Return the sum of the ranks' results. `partial` is overwritten."""
    return with_backward(partial, lambda values: _sum(values.detach(), group), Tensor.detach)


def scatter(replicated: Tensor, group: Any) -> Tensor:
    """Return this rank's channels of an input that all ranks have."""
    return with_backward(replicated, lambda values: _own(values, group), lambda gradient: _join(gradient, group))


def gather(own: Tensor, group: Any) -> Tensor:
    """Return all ranks' channels side by side."""
    return with_backward(own, lambda values: _join(values, group), lambda gradient: _own(gradient, group))


def _sum(values: Tensor, group: Any) -> Tensor:
    if group.size() > 1:
        dist.all_reduce(values := values.contiguous(), group=group)
    return values


def _own(values: Tensor, group: Any) -> Tensor:
    return values.chunk(group.size(), -1)[group.rank()].clone(memory_format=torch.contiguous_format)


def _join(values: Tensor, group: Any) -> Tensor:
    parts = [values.new_empty(values.shape) for _ in range(group.size())]
    dist.all_gather(parts, values.contiguous(), group=group)
    return torch.cat(parts, -1)
