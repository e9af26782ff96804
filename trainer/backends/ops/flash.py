"""Attention over packed sequences, on torch's variable-length flash attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from trainer.backends.ops.indexing import Sum, sum_by_index
from trainer.batch.packed import PackedBatch
from trainer.devices.base import FlashKernel, Segments


def _bounds(segments: Segments) -> tuple[Tensor, Tensor, int, int]:
    return segments.query_offsets, segments.key_offsets, segments.longest, segments.longest


def _window(segments: Segments) -> tuple[int, int]:
    return segments.window - 1 if segments.window else -1, 0


def _forward(query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
    options: dict[str, Any] = {"scale": segments.scale, "window_size": _window(segments)}
    options["enable_gqa"] = query.shape[1] != key.shape[1]
    output, total = varlen_attn(query, key, value, *_bounds(segments), return_aux=AuxRequest(lse=True), **options)
    return output, total


def _backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, total: Tensor, segments: Segments
) -> tuple[Tensor, Tensor, Tensor]:
    no_dropout = torch.zeros(2, dtype=torch.uint64, device=query.device)
    options = (not segments.window, no_dropout, segments.scale, list(_window(segments)))
    return torch.ops.torch_attn._varlen_attn_backward(
        grad, query, key, value, output, total, *_bounds(segments), *options
    )


TORCH = FlashKernel(_forward, _backward, takes_narrow_values=False)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    batch: PackedBatch,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
    kernel: FlashKernel = TORCH,
    summed: Sum = sum_by_index,
) -> Tensor:
    """Return causal attention over the batch's sequences. All tensors are [tokens, heads, size].

    `key` and `value` hold each token once, and `batch.key_rows` says which of them each sequence sees. If a sequence
    has fewer queries than keys, the queries are its last tokens. Values may be narrower than keys.
    """
    segments = Segments(batch.query_offsets, batch.key_offsets, batch.longest, scale, window)
    tensors = (query.contiguous(), key.contiguous(), value.contiguous())
    return _Attention.apply(*tensors, sinks, batch.key_rows, segments, kernel, summed)[..., : value.shape[-1]]


def attend_within(query: Tensor, key: Tensor, value: Tensor, starts: Tensor, longest: int) -> Tensor:
    """Return bidirectional attention, in which each token sees its full segment. Segments begin at `starts`."""
    output = varlen_attn(query.contiguous(), key.contiguous(), value.contiguous(), starts, starts, longest, longest)
    assert isinstance(output, Tensor)
    return output


def _for_each_sequence(
    key: Tensor, value: Tensor, key_rows: Tensor | None, kernel: FlashKernel
) -> tuple[Tensor, Tensor]:
    """Return keys and values as the kernel wants them: with a copy for each sequence, and perhaps of equal size."""
    if value.shape[-1] < key.shape[-1] and not kernel.takes_narrow_values:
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
        segments: Segments,
        kernel: FlashKernel,
        summed: Sum,
    ) -> Any:
        copies = _for_each_sequence(key, value, key_rows, kernel)
        output, total = kernel.forward(query, *copies, segments)
        if sinks is not None:
            keys_only, total = total, torch.logaddexp(total, sinks.float()[:, None])  # [heads, tokens]
            output.mul_((keys_only - total).exp().T[..., None])
        context.save_for_backward(query, key, value, output, total, sinks, key_rows)
        context.segments, context.kernel, context.summed = segments, kernel, summed
        return output

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Any:
        query, key, value, output, total, sinks, key_rows = context.saved_tensors
        grad, kernel = grads[0].contiguous(), context.kernel
        d_query, d_key, d_value = kernel.backward(
            grad, query, *_for_each_sequence(key, value, key_rows, kernel), output, total, context.segments
        )
        if key_rows is not None:
            d_key, d_value = (context.summed(each, key_rows, len(key), each.dtype) for each in (d_key, d_value))
        d_sinks = None
        if sinks is not None:
            d_sinks = -((sinks.float()[:, None] - total).exp() * (grad.float() * output).sum(-1).T).sum(1)
            d_sinks = d_sinks.type_as(sinks)
        return d_query, d_key, d_value[..., : value.shape[-1]], d_sinks, None, None, None, None
