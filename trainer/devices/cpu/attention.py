"""CPU kernels for the flash-attention operators, so that torch's real `varlen_attn` also runs on CPU."""

import functools
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

MAX_HEAD_SIZE = 256
FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
FLASH_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def _segments(cu_q: Tensor, cu_k: Tensor, causal: bool, window: int | None) -> Iterator[tuple[slice, slice, Any]]:
    """Yield each sequence's queries, keys and mask, aligned bottom-right as on a GPU.

    `window` is the number of earlier keys that a query can see.
    """
    for (q0, q1), (k0, k1) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        if q1 > q0:
            behind = torch.arange(k1 - k0 - (q1 - q0), k1 - k0)[:, None] - torch.arange(k1 - k0)
            hidden = (behind < 0) if window is None or window < 0 else (behind < 0) | (behind > window)
            yield slice(q0, q1), slice(k0, k1), torch.where(hidden, -torch.inf, 0.0) if causal else None


def _heads_first(*tensors: Tensor) -> Iterator[Tensor]:
    return (tensor.float().transpose(0, 1)[None] for tensor in tensors)


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_q: Tensor,
    cu_k: Tensor,
    max_q: int,
    max_k: int,
    dropout: float,
    causal: bool,
    debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    **unused: Any,
) -> tuple[Tensor, ...]:
    # Enforce what the CUDA kernel requires, except for half precision.
    assert query.shape[-1] == value.shape[-1] <= MAX_HEAD_SIZE and query.shape[-1] % 8 == 0
    assert cu_q.dtype == cu_k.dtype == torch.int32 and (int(cu_q[-1]), int(cu_k[-1])) == (len(query), len(key))
    assert cu_q.diff().max() <= max_q and cu_k.diff().max() <= max_k
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1 and query.dtype == key.dtype == value.dtype
    scale, causal = scale or query.shape[-1] ** -0.5, causal or window_size_right == 0
    output = torch.empty_like(query)
    lse = torch.empty(query.shape[1], len(query))
    for rows, columns, mask in _segments(cu_q, cu_k, causal, window_size_left):
        result, total = FLASH(*_heads_first(query[rows], key[columns], value[columns]), attn_mask=mask, scale=scale)
        output[rows], lse[:, rows] = result[0].transpose(0, 1), total[0]
    return output, lse, torch.empty(0), torch.empty(0), torch.empty(0)


def _backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    cu_q: Tensor,
    cu_k: Tensor,
    max_q: int,
    max_k: int,
    dropout: float,
    causal: bool,
    *rng: Tensor,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    **unused: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients. As in flash attention, the probabilities are rebuilt from `output` and `lse`."""
    scale, causal = scale or query.shape[-1] ** -0.5, causal or window_size_right == 0
    d_query, d_key, d_value = (torch.zeros_like(tensor) for tensor in (query, key, value))
    for rows, columns, mask in _segments(cu_q, cu_k, causal, window_size_left):
        inputs = _heads_first(grad[rows], query[rows], key[columns], value[columns], output[rows])
        grads = FLASH_BACKWARD(*inputs, lse[None, :, rows], 0.0, False, attn_mask=mask, scale=scale)
        d_query[rows], d_key[columns], d_value[columns] = (each[0].transpose(0, 1) for each in grads)
    return d_query, d_key, d_value


@functools.cache
def install() -> torch.library.Library:
    """Register the kernels. They stay registered while the returned library lives, and the cache keeps it alive."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _forward, "CPU")
    library.impl("_flash_attention_backward", _backward, "CPU")
    return library
