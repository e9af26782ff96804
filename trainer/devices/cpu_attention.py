"""CPU kernels under the flash-attention operators, so that torch's real `varlen_attn` runs here too."""

import functools
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

MAX_HEAD_SIZE = 256


def visible(queries: int, keys: int, window: int | None) -> Tensor:
    """[queries, keys]: the causal mask, aligned bottom-right as flash attention's is. `window` counts earlier keys."""
    behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    return (behind >= 0) if window is None or window < 0 else (behind >= 0) & (behind <= window)


def _segments(
    query: Tensor, key: Tensor, cu_q: Tensor, cu_k: Tensor, causal: bool, scale: float, window: int | None
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each sequence's rows, and its float32 scores as [key heads, heads in a group, queries, keys]."""
    for (q0, q1), (k0, k1) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        if q1 > q0:
            scores = torch.einsum("qgrd,kgd->grqk", _grouped(query[q0:q1], key), key[k0:k1].float()) * scale
            if causal:
                scores.masked_fill_(~visible(q1 - q0, k1 - k0, window), -torch.inf)
            yield slice(q0, q1), slice(k0, k1), scores


def _grouped(rows: Tensor, key: Tensor) -> Tensor:
    return rows.float().unflatten(1, (key.shape[1], -1))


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
    # What the CUDA kernel demands, apart from half precision.
    assert query.shape[-1] == value.shape[-1] <= MAX_HEAD_SIZE and query.shape[-1] % 8 == 0
    assert cu_q.dtype == cu_k.dtype == torch.int32 and (int(cu_q[-1]), int(cu_k[-1])) == (len(query), len(key))
    assert cu_q.diff().max() <= max_q and cu_k.diff().max() <= max_k
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1 and query.dtype == key.dtype == value.dtype
    scale, causal = scale or query.shape[-1] ** -0.5, causal or window_size_right == 0
    output = torch.empty_like(query)
    lse = torch.empty(query.shape[1], len(query))
    for rows, columns, scores in _segments(query, key, cu_q, cu_k, causal, scale, window_size_left):
        lse[:, rows] = scores.logsumexp(-1).flatten(0, 1)
        output[rows] = torch.einsum("grqk,kgd->qgrd", scores.softmax(-1), value[columns].float()).flatten(1, 2)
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
    """Like flash attention's, this rebuilds the probabilities from the `output` and `lse` that it is given."""
    scale, causal = scale or query.shape[-1] ** -0.5, causal or window_size_right == 0
    d_query, d_key, d_value = (torch.zeros_like(tensor) for tensor in (query, key, value))
    for rows, columns, scores in _segments(query, key, cu_q, cu_k, causal, scale, window_size_left):
        probabilities = scores.sub_(lse[:, rows].reshape(*scores.shape[:3], 1)).exp_()
        d_output = _grouped(grad[rows], key)
        expected = (d_output * _grouped(output[rows], key)).sum(-1).permute(1, 2, 0)[..., None]
        d_scores = torch.einsum("qgrd,kgd->grqk", d_output, value[columns].float())
        d_scores.sub_(expected).mul_(probabilities).mul_(scale)
        d_query[rows] = torch.einsum("grqk,kgd->qgrd", d_scores, key[columns].float()).flatten(1, 2)
        d_key[columns] = torch.einsum("grqk,qgrd->kgd", d_scores, _grouped(query[rows], key))
        d_value[columns] = torch.einsum("grqk,qgrd->kgd", probabilities, d_output)
    return d_query, d_key, d_value


@functools.cache
def install() -> torch.library.Library:
    """The kernels stay registered for as long as the returned library lives, which the cache sees to."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _forward, "CPU")
    library.impl("_flash_attention_backward", _backward, "CPU")
    return library
