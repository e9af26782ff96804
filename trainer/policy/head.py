"""Per-token statistics from hidden states, without ever holding tokens x vocabulary logits."""

from typing import Any

import torch
from torch import Tensor

from trainer.batch import TokenStats

CHUNK_LOGITS = 1 << 26


def token_stats(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> TokenStats:
    """`hidden` is [targets, hidden size] and `weight` [vocabulary, hidden size]. The entropy carries no gradient."""
    return TokenStats(*_Head.apply(hidden, weight, targets, temperature))


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    rows = max(1, CHUNK_LOGITS // len(weight))
    return [slice(start, start + rows) for start in range(0, len(hidden), rows)]


def _log_softmax(hidden: Tensor, weight: Tensor, temperature: float) -> Tensor:
    return (hidden @ weight.T).float().div_(temperature).log_softmax(-1)


class _Head(torch.autograd.Function):
    """The backward pass computes each chunk's logits again instead of keeping them."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> Any:
        logprobs, entropy = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(2))
        for rows in _chunks(hidden, weight):
            every = _log_softmax(hidden[rows], weight, temperature)
            logprobs[rows] = every.gather(1, targets[rows, None])[:, 0]
            entropy[rows] = -every.exp().mul_(every).sum(-1)
        context.save_for_backward(hidden, weight, targets)
        context.temperature, context.main_grad = temperature, getattr(weight, "main_grad", None)
        context.mark_non_differentiable(entropy)
        return logprobs, entropy

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Any:
        hidden, weight, targets = context.saved_tensors
        scale = grads[0][:, None] / context.temperature
        d_hidden = torch.empty_like(hidden)
        for rows in _chunks(hidden, weight):
            d_logits = _log_softmax(hidden[rows], weight, context.temperature).exp_().mul_(-scale[rows])
            d_logits = d_logits.scatter_add_(1, targets[rows, None], scale[rows]).to(hidden.dtype)
            d_hidden[rows] = d_logits @ weight
            # Straight into Megatron's float32 gradient buffer, so that chunks are not summed in bfloat16.
            context.main_grad.add_(d_logits.T @ hidden[rows])
        # DDP's hook, which starts the reduction, runs only for a parameter that gets a gradient.
        return d_hidden, weight.new_zeros(()).expand_as(weight), None, None
