"""The LM head: per-token statistics from hidden states, computed in chunks so that the full logits never exist."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.config.budgets import CHUNK_LOGITS

# Takes hidden states, this rank's shard of the head, the token ids to score and the head's process group. Returns a
# float32 row per target. If the shard is None, the first argument holds logits. With no group, the head is unsharded.
HeadFn = Callable[[Tensor, Tensor | None, Tensor, Any], Tensor]


def token_stats(
    hidden: Tensor,
    weight: Tensor | None,
    asked: Tensor,
    group: Any,
    *,
    temperature: float,
    vocabulary: int,
    chunk: int = CHUNK_LOGITS,
) -> Tensor:
    """Return [targets, 1 + k]: the entropy, then the log-probs of the k token ids in `asked` [targets, k].

    `hidden` is [targets, hidden size], and `weight` is this rank's shard of the head, including padding. Collective
    over `group`, whose ranks exchange 2 + k numbers per target, once. The entropy has no gradient. The gradient of
    `hidden` is partial, and must still be summed over the group. At most `chunk` logits exist at a time.
    """
    if weight is None:
        logprobs = (hidden.float() / temperature).log_softmax(-1)
        return torch.cat([-(logprobs.exp() * logprobs).sum(-1, keepdim=True).detach(), logprobs.gather(1, asked)], 1)
    first = group.rank() * len(weight) if group else 0
    return _Head.apply(hidden, weight, asked - first, temperature, vocabulary - first, group, chunk)


def top_k_logits(
    hidden: Tensor,
    weight: Tensor | None,
    _: Tensor,
    group: Any,
    *,
    count: int,
    temperature: float,
    vocabulary: int,
    chunk: int = CHUNK_LOGITS,
) -> Tensor:
    """Return [targets, 2 * count]: the most likely token ids, then their logits. Collective over `group`.

    The ids are float32, which holds them exactly.
    """
    if weight is None:
        logits, tokens = (hidden[:, :vocabulary].float() / temperature).topk(min(count, vocabulary))
        return torch.cat([tokens, logits], 1)
    first = group.rank() * len(weight) if group else 0
    held, count = weight[: max(vocabulary - first, 0)], min(count, vocabulary)
    own = hidden.new_full((2, len(hidden), count), -torch.inf, dtype=torch.float32)
    for rows in _chunks(hidden, weight, chunk):
        logits, tokens = _logits(hidden[rows], held, temperature).topk(min(count, len(held)))
        own[:, rows, : logits.shape[1]] = torch.stack([tokens + first, logits])
    tokens, logits = torch.cat(_gathered(own, group), -1)
    logits, indices = logits.topk(count)
    return torch.cat([tokens.gather(1, indices), logits], 1)


def full_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return all logits in float32, for a model that does more with them than `token_stats` can do in chunks."""
    logits = _Logits.apply(hidden, weight)
    return logits if bias is None else logits + bias


class _Logits(torch.autograd.Function):
    """The head's product in float32. It needs its own backward pass, since torch has none for `out_dtype`."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(hidden, weight)
        return _logits(hidden, weight, 1)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Any:
        hidden, weight = context.saved_tensors
        grad = grads[0].type_as(hidden)
        return grad @ weight, grad.T @ hidden if context.needs_input_grad[1] else None


def _gathered(own: Tensor, group: Any) -> list[Tensor]:
    if not group or group.size() == 1:
        return [own]
    every = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(every, own, group)
    return every


def _chunks(hidden: Tensor, weight: Tensor, chunk: int) -> list[slice]:
    rows = max(1, chunk // len(weight))
    return [slice(start, start + rows) for start in range(0, len(hidden), rows)]


def _logits(hidden: Tensor, weight: Tensor, temperature: float) -> Tensor:
    """Return logits straight from the float32 accumulator. bfloat16 would round a logit near 30 by up to 0.06."""
    logits = torch.mm(hidden, weight.T, out_dtype=torch.float32)
    return logits if temperature == 1 else logits.div_(temperature)


class _Head(torch.autograd.Function):
    """The chunked, vocabulary-parallel log-softmax. The backward pass computes each chunk's logits again."""

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        padded: Tensor,
        targets: Tensor,
        temperature: float,
        tokens: int,
        group: Any,
        chunk: int,
    ) -> Any:
        weight = padded[:tokens]
        held = (targets >= 0) & (targets < len(weight))
        targets = targets.where(held, 0)
        # Over this rank's tokens alone: the log of the softmax's denominator, its entropy, and the targets' log-probs.
        own = hidden.new_empty(len(hidden), 2 + targets.shape[1], dtype=torch.float32)
        for rows in _chunks(hidden, weight, chunk):
            logits = _logits(hidden[rows], weight, temperature)
            highest = logits.amax(-1)
            odds = logits.sub_(highest[:, None]).exp()
            mass = odds.sum(-1)
            own[rows, 0] = highest + mass.log()
            own[rows, 1] = mass.log() - odds.mul_(logits).sum(-1) / mass
            own[rows, 2:] = logits.gather(1, targets[rows]) - mass.log()[:, None]
        own[:, 2:].masked_fill_(~held, -torch.inf)
        masses, entropies, logprobs = torch.stack(_gathered(own, group)).tensor_split([1, 2], -1)
        total = masses.logsumexp(0)
        shares = masses - total
        entropy = (shares.exp() * (entropies - shares)).sum(0)
        context.save_for_backward(hidden, padded, targets, held, total)
        context.temperature, context.tokens, context.chunk = temperature, tokens, chunk
        context.main_grad = getattr(padded, "main_grad", None)
        return torch.cat([entropy, (logprobs + shares).amax(0)], 1)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Any:
        hidden, padded, targets, held, total = context.saved_tensors
        weight, trained = padded[: context.tokens], context.needs_input_grad[1]
        scale = grads[0][:, 1:] / context.temperature
        d_hidden, d_weight = torch.empty_like(hidden), context.main_grad
        if trained and d_weight is None:
            d_weight = torch.zeros_like(padded, dtype=torch.float32)
        for rows in _chunks(hidden, weight, context.chunk):
            d_logits = _logits(hidden[rows], weight, context.temperature).sub_(total[rows]).exp_()
            d_logits.mul_(-scale[rows].sum(1, keepdim=True)).scatter_add_(1, targets[rows], scale[rows] * held[rows])
            d_logits = d_logits.to(hidden.dtype)
            d_hidden[rows] = d_logits @ weight
            if trained:
                # Chunks are summed in float32. Under Megatron, `d_weight` is DDP's own gradient buffer.
                d_weight[: len(weight)].add_(d_logits.T @ hidden[rows])
        if trained and context.main_grad is not None:
            # DDP's hook, which starts the reduction, runs only for a parameter that gets a gradient.
            d_weight = padded.new_zeros(()).expand_as(padded)
        return d_hidden, d_weight if trained else None, None, None, None, None, None
