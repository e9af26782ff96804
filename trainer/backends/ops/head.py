"""The LM head: per-token statistics from hidden states, computed in chunks so that the full logits never exist."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from trainer.batch.kept import KeptSets
from trainer.config.budgets import CHUNK_LOGITS

# Takes hidden states, this rank's shard of the head, the token ids to score, the head's process group and the kept
# sets. Returns a float32 row per target. If the shard is None, the first argument holds logits. With no group, the head
# is unsharded.
HeadFn = Callable[[Tensor, Tensor | None, Tensor, Any, KeptSets | None], Tensor]


def token_stats(
    hidden: Tensor,
    weight: Tensor | None,
    asked: Tensor,
    group: Any,
    kept: KeptSets | None = None,
    *,
    temperature: float,
    vocabulary: int,
    chunk: int = CHUNK_LOGITS,
    entropy_gradient: bool = False,
) -> Tensor:
    """Return [targets, 1 + k]: the entropy, then the log-probs of the k token ids in `asked` [targets, k].

    `hidden` is [targets, hidden size], and `weight` is this rank's shard of the head, including padding. With `kept`,
    the log-probs are normalised over each target's kept set. The entropy is always that of the whole vocabulary, and
    has a gradient only with `entropy_gradient`. Collective over `group`, whose ranks exchange 3 + k numbers per target,
    once. The gradient of `hidden` is partial, and must still be summed over the group. At most `chunk` logits exist at
    a time.
    """
    if weight is None:
        logprobs = (hidden.float() / temperature).log_softmax(-1)
        entropy, found = -(logprobs.exp() * logprobs).sum(-1, keepdim=True), logprobs.gather(1, asked)
        if kept:
            cut = _Cut(kept, 0).mask(slice(0, len(hidden)), logprobs)
            found = found - logprobs.masked_fill(cut, -torch.inf).logsumexp(-1, keepdim=True)
        return torch.cat([entropy if entropy_gradient else entropy.detach(), found], 1)
    first = group.rank() * len(weight) if group else 0
    options = _Options(temperature, vocabulary - first, group, chunk, kept and _Cut(kept, first), entropy_gradient)
    return _Head.apply(hidden, weight, asked - first, options)


def top_k_logits(
    hidden: Tensor,
    weight: Tensor | None,
    _: Tensor,
    group: Any,
    __: KeptSets | None = None,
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
    tokens, logits = torch.cat(gathered(own, group), -1)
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


def gathered(own: Tensor, group: Any) -> list[Tensor]:
    """Return each rank's tensor. Collective over `group`, if there is one."""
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


class _Cut:
    """The tokens that sampling has cut off, in a shard of the vocabulary that begins at the token `first`."""

    def __init__(self, kept: KeptSets, first: int) -> None:
        self._kept, self._first, self._starts = kept, first, np.concatenate([[0], kept.sizes.cumsum()])

    def mask(self, rows: slice, logits: Tensor) -> Tensor:
        """Return which of the `logits` of some consecutive targets are cut off."""
        tokens = self._kept.tokens[self._starts[rows.start] : self._starts[rows.start + len(logits)]] - self._first
        places = np.arange(len(logits)).repeat(self._kept.sizes[rows]) * logits.shape[1] + tokens
        held = torch.from_numpy(places[(tokens >= 0) & (tokens < logits.shape[1])]).to(logits.device)
        return (
            torch.ones(logits.numel(), dtype=torch.bool, device=logits.device)
            .index_fill_(0, held, False)
            .view_as(logits)
        )


class _Options(NamedTuple):
    temperature: float
    tokens: int  # in this rank's shard and the later ones, without padding
    group: Any
    chunk: int
    cut: _Cut | None
    entropy_gradient: bool


class _Head(torch.autograd.Function):
    """The chunked, vocabulary-parallel log-softmax. The backward pass computes each chunk's logits again."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, padded: Tensor, targets: Tensor, options: _Options) -> Any:
        weight = padded[: options.tokens]
        held = (targets >= 0) & (targets < len(weight))
        targets = targets.where(held, 0)
        # Over this rank's tokens alone: the log of the softmax's denominator, its entropy, the log of the kept tokens'
        # probability, and the targets' log-probs.
        own = hidden.new_zeros(len(hidden), 3 + targets.shape[1], dtype=torch.float32)
        for rows in _chunks(hidden, weight, options.chunk):
            logits = _logits(hidden[rows], weight, options.temperature)
            highest = logits.amax(-1)
            odds = logits.sub_(highest[:, None]).exp()
            mass = odds.sum(-1)
            own[rows, 0] = highest + mass.log()
            own[rows, 1] = mass.log() - odds.mul_(logits).sum(-1) / mass
            own[rows, 3:] = logits.gather(1, targets[rows]) - mass.log()[:, None]
            if options.cut:
                del odds
                logits.masked_fill_(options.cut.mask(rows, logits), -torch.inf)
                own[rows, 2] = logits.logsumexp(-1) - mass.log()
        own[:, 3:].masked_fill_(~held, -torch.inf)
        masses, entropies, kept, logprobs = torch.stack(gathered(own, options.group)).tensor_split([1, 2, 3], -1)
        total = masses.logsumexp(0)
        shares = masses - total
        entropy, logprobs = (shares.exp() * (entropies - shares)).sum(0), (logprobs + shares).amax(0)
        kept = (kept + shares).logsumexp(0) if options.cut else torch.zeros_like(total)
        context.save_for_backward(hidden, padded, targets, held, total, entropy, kept)
        context.options, context.main_grad = options, getattr(padded, "main_grad", None)
        return torch.cat([entropy, logprobs - kept], 1)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Any:
        hidden, padded, targets, held, total, entropy, kept = context.saved_tensors
        options: _Options = context.options
        weight, trained = padded[: options.tokens], context.needs_input_grad[1]
        entropy_scale, scale = (grads[0] / options.temperature).tensor_split([1], 1)
        d_hidden, d_weight = torch.empty_like(hidden), context.main_grad
        if trained and d_weight is None:
            d_weight = torch.zeros_like(padded, dtype=torch.float32)
        for rows in _chunks(hidden, weight, options.chunk):
            logprobs = _logits(hidden[rows], weight, options.temperature).sub_(total[rows])
            d_entropy = None
            if options.entropy_gradient:  # its derivative by a logit is -p (log p + H)
                d_entropy = (logprobs + entropy[rows]).mul_(-entropy_scale[rows]).mul_(logprobs.exp())
            if options.cut:
                logprobs.sub_(kept[rows]).masked_fill_(options.cut.mask(rows, logprobs), -torch.inf)
            d_logits = logprobs.exp_().mul_(-scale[rows].sum(1, keepdim=True))
            d_logits.scatter_add_(1, targets[rows], scale[rows] * held[rows])
            d_logits = (d_logits if d_entropy is None else d_logits.add_(d_entropy)).to(hidden.dtype)
            del logprobs, d_entropy
            d_hidden[rows] = d_logits @ weight
            if trained:
                # Chunks are summed in float32. Under Megatron, `d_weight` is DDP's own gradient buffer.
                d_weight[: len(weight)].add_(d_logits.T @ hidden[rows])
        if trained and context.main_grad is not None:
            # DDP's hook, which starts the reduction, runs only for a parameter that gets a gradient.
            d_weight = padded.new_zeros(()).expand_as(padded)
        return d_hidden, d_weight if trained else None, None, None
