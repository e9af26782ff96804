"""Attention over packed sequences, on torch's variable-length flash attention."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from trainer.batch import PackedBatch


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    batch: PackedBatch,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal. All are [tokens, heads, size]. A sequence with fewer queries than keys has the last ones."""
    segments = (batch.query_offsets, batch.key_offsets, batch.longest, batch.longest)
    options: dict[str, Any] = {
        "scale": scale,
        "window_size": (window - 1 if window else -1, 0),
        "enable_gqa": query.shape[1] != key.shape[1],
    }
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    if sinks is not None:
        return _WithSinks.apply(query, key, value, sinks, segments, options)
    output = varlen_attn(query, key, value, *segments, **options)
    assert isinstance(output, Tensor)
    return output


def attend_within(query: Tensor, key: Tensor, value: Tensor, starts: Tensor, longest: int) -> Tensor:
    """Not causal: each token sees its whole segment."""
    output = varlen_attn(query.contiguous(), key.contiguous(), value.contiguous(), starts, starts, longest, longest)
    assert isinstance(output, Tensor)
    return output


class _WithSinks(torch.autograd.Function):
    """A sink is one more logit in each softmax, with no value.

    `varlen_attn` drops the gradient of its log-sum-exp, so autograd cannot be left to do this. Flash attention's
    backward rebuilds the probabilities from an output and a log-sum-exp, and is right if both include the sink.
    """

    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, segments: Any, options: Any
    ) -> Any:
        output, keys_only = varlen_attn(query, key, value, *segments, return_aux=AuxRequest(lse=True), **options)
        total = torch.logaddexp(keys_only, sinks.float()[:, None])  # [heads, tokens]
        output.mul_((keys_only - total).exp().T[..., None])
        context.save_for_backward(query, key, value, output, total, sinks)
        context.segments, context.options = segments, options
        return output

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Any:
        query, key, value, output, total, sinks = context.saved_tensors
        grad, window = grads[0].contiguous(), list(context.options["window_size"])
        no_dropout = torch.zeros(2, dtype=torch.uint64, device=query.device)
        arguments = (*context.segments, window == [-1, 0], no_dropout, context.options["scale"], window)
        inputs = torch.ops.torch_attn._varlen_attn_backward(grad, query, key, value, output, total, *arguments)
        d_sinks = -((sinks.float()[:, None] - total).exp() * (grad.float() * output).sum(-1).T).sum(1)
        return *inputs, d_sinks.type_as(sinks), None, None
