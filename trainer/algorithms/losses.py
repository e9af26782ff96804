"""The losses. Each returns a value for every trained token, and the learner averages them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.config import AlgorithmConfig

# A larger log-ratio says nothing more, and its exponential could overflow.
MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class LossInputs:
    """What a loss sees of a micro-batch. Every tensor has one entry, or one row, for each trained token."""

    logprobs: Tensor  # under the current weights, with a gradient
    old_logprobs: Tensor  # under the weights at the start of the step
    advantages: Tensor
    entropy: Tensor  # without a gradient
    top_k_logprobs: Tensor  # [tokens, k]: the current log-probs of the teacher's most likely tokens, with a gradient
    columns: Mapping[str, Tensor]  # the per-token columns that the samples have, such as `rollout_logprobs`


# The loss of each token, and per-token metrics under any names. Each metric is logged as its mean over the step.
LossOutput = tuple[Tensor, dict[str, Tensor]]
Loss = Callable[[LossInputs], LossOutput]


def policy_gradient(inputs: LossInputs, settings: AlgorithmConfig) -> LossOutput:
    """Return PPO's clipped objective with a k3 KL penalty: -w min(r A, clip(r) A) + kl_coef (exp(d) - d - 1).

    Here r = p / p_old and d = log p_ref - log p. With `importance_cap`, w is the truncated importance weight
    p_old / p_rollout, and otherwise it is 1.
    """
    old, advantages = inputs.old_logprobs, inputs.advantages
    ratio = _bounded(inputs.logprobs - old).exp()
    highest = 1 + (settings.clip_high or settings.clip)
    # A clip acts only once the ratio has moved far enough in the direction that the advantage asks for.
    clipped = torch.where(advantages > 0, ratio.clamp(max=highest), ratio.clamp(1 - settings.clip, settings.dual_clip))
    per_token = -clipped * advantages
    metrics = {"clipped_share": (clipped != ratio) & (advantages != 0)}
    if settings.importance_cap and "rollout_logprobs" in inputs.columns:
        importance = _bounded(old - inputs.columns["rollout_logprobs"]).exp()
        metrics["capped_share"] = importance > settings.importance_cap
        per_token = per_token * importance.clamp(max=settings.importance_cap)
    if "reference_logprobs" in inputs.columns:
        gap = _bounded(inputs.columns["reference_logprobs"] - inputs.logprobs)
        metrics["kl"] = gap.expm1() - gap
        per_token = per_token + settings.kl_coef * metrics["kl"]
    return per_token, metrics


def negative_log_likelihood(inputs: LossInputs) -> LossOutput:
    return -inputs.logprobs, {}


def reverse_kl(inputs: LossInputs) -> LossOutput:
    """Return KL(student, teacher), with both distributions renormalised over the teacher's most likely tokens."""
    student, teacher = inputs.top_k_logprobs.log_softmax(-1), inputs.columns["teacher_logits"].log_softmax(-1)
    return (student.exp() * (student - teacher)).sum(-1), {}


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
