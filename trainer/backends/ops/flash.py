"""Attention over packed sequences, on torch's variable-length flash attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from trainer.backends.ops.indexing import sum_rows
from trainer.batch.packed import PackedBatch


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    batch: PackedBatch,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Return causal attention over the batch's sequences. All tensors are [tokens, heads, size].

    `key` and `value` hold each token once, and `batch.key_rows` says which of them each sequence sees. If a sequence
    has fewer queries than keys, the queries are its last tokens. Values may be narrower than keys.
    """
    options = {
        "scale": scale,
        "window_size": (window - 1 if window else -1, 0),
        "enable_gqa": query.shape[1] != key.shape[1],
    }
    segments = (batch.query_offsets, batch.key_offsets, batch.longest, batch.longest)
    tensors = (query.contiguous(), key.contiguous(), value.contiguous())
    return _Attention.apply(*tensors, sinks, batch.key_rows, segments, options)[..., : value.shape[-1]]


def attend_within(query: Tensor, key: Tensor, value: Tensor, starts: Tensor, longest: int) -> Tensor:
    """Return bidirectional attention, in which each token sees its full segment. Segments begin at `starts`."""
    output = varlen_attn(query.contiguous(), key.contiguous(), value.contiguous(), starts, starts, longest, longest)
    assert isinstance(output, Tensor)
    return output


def _for_each_sequence(key: Tensor, value: Tensor, key_rows: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return keys and values as flash attention wants them: of equal size, and with a copy for each sequence."""
    if value.shape[-1] < key.shape[-1]:
        value = F.pad(value, (0, key.shape[-1] - value.shape[-1]))
    return (key, value) if key_rows is None else (key.index_select(0, key_rows), value.index_select(0, key_rows))


class _Attention(torch.autograd.Function):
    """Flash attention with shared keys and with sinks, neither of which can be left to autograd.

    Each response needs its own copy of its prompt's keys and values. Autograd would save the copies of every layer, so
    the backward pass makes them again instead.

    A sink is one more logit in each softmax, with no value. `varlen_attn` drops the gradient of its log-sum-exp, but
    its backward pass rebuilds the probabilities from an output and a log-sum-exp, and is right if both include the
    sink.
    """

    @staticmethod
    def forward(
        context: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        key_rows: Tensor | None,
        segments: Any,
        options: Any,
    ) -> Any:
        copies = _for_each_sequence(key, value, key_rows)
        output, total = varlen_attn(query, *copies, *segments, return_aux=AuxRequest(lse=True), **options)
        if sinks is not None:
            keys_only, total = total, torch.logaddexp(total, sinks.float()[:, None])  # [heads, tokens]
            output.mul_((keys_only - total).exp().T[..., None])
        context.save_for_backward(query, key, value, output, total, sinks, key_rows)
        context.segments, context.options = segments, options
        return output

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Any:
        query, key, value, output, total, sinks, key_rows = context.saved_tensors
        grad, window = grads[0].contiguous(), list(context.options["window_size"])
        no_dropout = torch.zeros(2, dtype=torch.uint64, device=query.device)
        arguments = (*context.segments, window == [-1, 0], no_dropout, context.options["scale"], window)
        d_query, d_key, d_value = torch.ops.torch_attn._varlen_attn_backward(
            grad, query, *_for_each_sequence(key, value, key_rows), output, total, *arguments
        )
        if key_rows is not None:
            d_key, d_value = sum_rows(d_key, key_rows, len(key)), sum_rows(d_value, key_rows, len(key))
        d_sinks = None
        if sinks is not None:
            d_sinks = -((sinks.float()[:, None] - total).exp() * (grad.float() * output).sum(-1).T).sum(1)
            d_sinks = d_sinks.type_as(sinks)
        return d_query, d_key, d_value[..., : value.shape[-1]], d_sinks, None, None, None
