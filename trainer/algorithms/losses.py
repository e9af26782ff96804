"""The losses. Each gives a value for every target, and what else it measures there."""

import torch
from torch import Tensor

from trainer.batch.packed import PackedBatch, TokenStats
from trainer.config import AlgorithmConfig

# exp() of a log-ratio beyond this says nothing more, and could overflow.
MAX_LOG_RATIO = 20.0
MEASURES = ("loss", "entropy", "prob_error", "clipped_share", "capped_share", "kl")

Terms = tuple[Tensor, dict[str, Tensor]]


def loss(stats: TokenStats, batch: PackedBatch, algorithm: AlgorithmConfig) -> Terms:
    """This micro-batch's share of the update's loss, and its sums for the metrics.

    `batch.weights` holds the denominators, which are over all ranks.
    """
    per_token, measures = {"sft": _imitation, "distillation": _reverse_kl}.get(algorithm.name, _policy_gradient)(
        stats, batch, algorithm
    )
    value = (per_token * batch.weights).sum()
    measures |= {"entropy": stats.entropy, "loss": value}
    if batch.rollout_logprobs is not None:
        measures["prob_error"] = (_old(stats, batch) - batch.rollout_logprobs).abs().exp()
    return value, {name: values.detach().double().sum() for name, values in measures.items() if batch.sample_ids}


def _old(stats: TokenStats, batch: PackedBatch) -> Tensor:
    """The trainer's log-probs under the weights that generated."""
    return stats.logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def _policy_gradient(stats: TokenStats, batch: PackedBatch, algorithm: AlgorithmConfig) -> Terms:
    """-w min(r A, clip(r) A) + kl_coef (exp(d) - d - 1),  with r = p / p_old and d = log p_ref - log p."""
    old, advantages = _old(stats, batch), batch.advantages
    ratio = _bounded(stats.logprobs - old).exp()
    highest = 1 + (algorithm.clip_high or algorithm.clip)
    # The clips stop a move only once it has gone far enough in the direction that its advantage asks for.
    counted = torch.where(
        advantages > 0, ratio.clamp(max=highest), ratio.clamp(1 - algorithm.clip, algorithm.dual_clip)
    )
    per_token = -counted * advantages
    measures = {"clipped_share": (counted != ratio) & (advantages != 0)}
    if algorithm.importance_cap and batch.rollout_logprobs is not None:
        importance = _bounded(old - batch.rollout_logprobs).exp()
        measures["capped_share"] = importance > algorithm.importance_cap
        per_token = per_token * importance.clamp(max=algorithm.importance_cap)
    if batch.reference_logprobs is not None:
        gap = _bounded(batch.reference_logprobs - stats.logprobs)
        measures["kl"] = gap.expm1() - gap
        per_token = per_token + algorithm.kl_coef * measures["kl"]
    return per_token, measures


def _imitation(stats: TokenStats, batch: PackedBatch, algorithm: AlgorithmConfig) -> Terms:
    return -stats.logprobs, {}


def _reverse_kl(stats: TokenStats, batch: PackedBatch, algorithm: AlgorithmConfig) -> Terms:
    """KL(student, teacher), with both renormalised over the teacher's likeliest tokens."""
    if batch.teacher_logits is None:  # padding
        return stats.logprobs, {}
    student, teacher = stats.others.log_softmax(-1), batch.teacher_logits.log_softmax(-1)
    return (student.exp() * (student - teacher)).sum(-1), {}
