"""The GRPO loss."""

import torch
from torch import Tensor

from trainer.batch import PackedBatch, TokenStats
from trainer.config import Algorithm

# exp() of a log-ratio beyond this says nothing more, and could overflow.
MAX_LOG_RATIO = 20.0


def grpo_loss(stats: TokenStats, batch: PackedBatch, algorithm: Algorithm) -> tuple[Tensor, dict[str, Tensor]]:
    """This micro-batch's share of the update's loss, and its sums for the metrics. All tensors are [targets].

    Each token adds  -min(r A, clip(r) A) + kl_coef (exp(d) - d - 1),  with r = p / p_old and d = log p_ref - log p.
    `batch.weights` holds the denominator: 1 / (the update's response tokens over all ranks), or 0 for padding.
    """
    logprobs = stats.logprobs
    old = logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs
    ratio = (logprobs - old).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    plain = -ratio * batch.advantages
    clipped = -ratio.clamp(1 - algorithm.clip, 1 + algorithm.clip) * batch.advantages
    per_token = torch.maximum(plain, clipped)
    measures = {
        "prob_error": (old - batch.rollout_logprobs).abs().exp(),
        "entropy": stats.entropy,
        "clipped_share": clipped > plain,
    }
    if batch.reference_logprobs is not None:
        gap = (batch.reference_logprobs - logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        measures["kl"] = gap.expm1() - gap
        per_token = per_token + algorithm.kl_coef * measures["kl"]
    loss = (per_token * batch.weights).sum()
    sums = {name: values.detach().double().where(batch.weights > 0, 0).sum() for name, values in measures.items()}
    return loss, sums | {"loss": loss.detach().double()}
