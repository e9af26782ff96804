"""What is applied on top of any policy loss: corrections for the engines' mismatch, a KL penalty, an entropy bonus."""

import torch
from torch import Tensor

from trainer.algorithms.losses import Loss, LossInputs, LossOutput, bounded
from trainer.config import AlgorithmConfig


def corrected(inputs: LossInputs, loss: Loss, settings: AlgorithmConfig) -> LossOutput:
    """Return w loss + kl_coef (exp(d) - d - 1) - entropy_coef H, where d = log p_ref - log p."""
    per_token, metrics = loss(inputs)
    if settings.corrects_mismatch and "rollout_logprobs" in inputs.columns:
        weights, shares = _mismatch_weights(inputs, settings)
        per_token, metrics = per_token * weights, metrics | shares
    if "reference_logprobs" in inputs.columns:
        gap = bounded(inputs.columns["reference_logprobs"] - inputs.logprobs)
        metrics["kl"] = gap.expm1() - gap
        per_token = per_token + settings.kl_coef * metrics["kl"]
    if settings.entropy_coef:
        per_token = per_token - settings.entropy_coef * inputs.entropy
    return per_token, metrics


def _mismatch_weights(inputs: LossInputs, settings: AlgorithmConfig) -> tuple[Tensor, dict[str, Tensor]]:
    """Return each token's weight w from the importance ratio p_old / p_rollout, and which were capped and masked."""
    log_ratio = inputs.old_logprobs - inputs.columns["rollout_logprobs"]
    ratio = bounded(log_ratio).exp()
    weights, masked = torch.ones_like(ratio), torch.zeros_like(ratio, dtype=torch.bool)
    metrics = {}
    if settings.token_mask:
        weights, masked = ratio, _outside(ratio, settings.token_mask)
    if settings.importance_cap:
        weights, metrics["capped_share"] = ratio.clamp(max=settings.importance_cap), ratio > settings.importance_cap
    if settings.sequence_mask:
        of_sample = inputs.over_samples(torch.sum if settings.sequence_ratio == "product" else torch.mean, log_ratio)
        masked = masked | _outside(of_sample.exp(), settings.sequence_mask)
    if settings.masks:
        metrics["masked_share"] = masked
    return weights * ~masked, metrics


def _outside(ratio: Tensor, bounds: tuple[float, float]) -> Tensor:
    return (ratio < bounds[0]) | (ratio > bounds[1])
