"""Per-token statistics from hidden states, without ever holding tokens x vocabulary logits."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.batch import TokenStats

CHUNK_LOGITS = 1 << 26


def token_stats(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, vocabulary: int, group: Any
) -> TokenStats:
    """`hidden` is [targets, hidden size], and `weight` this rank's rows of the head, padding included.

    The ranks of `group` exchange three numbers a target, once. The entropy carries no gradient, and the gradient of
    `hidden` is this rank's part of a sum.
    """
    first = group.rank() * len(weight)
    return TokenStats(*_Head.apply(hidden, weight, targets - first, temperature, vocabulary - first, group))


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    rows = max(1, CHUNK_LOGITS // len(weight))
    return [slice(start, start + rows) for start in range(0, len(hidden), rows)]


def _logits(hidden: Tensor, weight: Tensor, temperature: float) -> Tensor:
    return (hidden @ weight.T).float().div_(temperature)


class _Head(torch.autograd.Function):
    """The backward pass computes each chunk's logits again instead of keeping them."""

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, padded: Tensor, targets: Tensor, temperature: float, tokens: int, group: Any
    ) -> Any:
        weight = padded[:tokens]
        held = (targets >= 0) & (targets < len(weight))
        targets = targets.where(held, 0)[:, None]
        # Over this rank's tokens alone: the log of the softmax's denominator, its entropy, and the target's log-prob.
        own = hidden.new_empty(3, len(hidden), dtype=torch.float32)
        for rows in _chunks(hidden, weight):
            logits = _logits(hidden[rows], weight, temperature)
            own[0, rows] = logits.logsumexp(-1)
            logits.sub_(own[0, rows, None])
            own[1, rows] = -logits.exp().mul_(logits).sum(-1)
            own[2, rows] = logits.gather(1, targets[rows])[:, 0]
        own[2].masked_fill_(~held, -torch.inf)
        every = [own] if group.size() == 1 else [torch.empty_like(own) for _ in range(group.size())]
        if group.size() > 1:
            dist.all_gather(every, own, group)
        masses, entropies, logprobs = torch.stack(every, 1)
        total = masses.logsumexp(0)
        shares = masses - total
        entropy = (shares.exp() * (entropies - shares)).sum(0)
        context.save_for_backward(hidden, padded, targets, held, total)
        context.temperature, context.tokens, context.main_grad = temperature, tokens, getattr(padded, "main_grad", None)
        context.mark_non_differentiable(entropy)
        return (logprobs + shares).amax(0), entropy

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Any:
        hidden, padded, targets, held, total = context.saved_tensors
        weight, trained = padded[: context.tokens], context.needs_input_grad[1]
        scale = grads[0][:, None] / context.temperature
        d_hidden = torch.empty_like(hidden)
        for rows in _chunks(hidden, weight):
            d_logits = _logits(hidden[rows], weight, context.temperature).sub_(total[rows, None]).exp_()
            d_logits.mul_(-scale[rows]).scatter_add_(1, targets[rows], scale[rows] * held[rows, None])
            d_logits = d_logits.to(hidden.dtype)
            d_hidden[rows] = d_logits @ weight
            if trained:  # straight into Megatron's float32 gradient buffer, so that chunks are not summed in bfloat16
                context.main_grad[: len(weight)].add_(d_logits.T @ hidden[rows])
        # DDP's hook, which starts the reduction, runs only for a parameter that gets a gradient.
        return d_hidden, padded.new_zeros(()).expand_as(padded) if trained else None, None, None, None, None
