"""The losses. Each returns a value for every trained token, and the learner averages them.

In the formulas, A is the advantage, and r is p / p_old: the token's probability now, over that at the step's start.
"""

from collections.abc import Callable, Mapping, Sequence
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
    entropy: Tensor  # it has a gradient only if `AlgorithmConfig.trains_entropy`
    top_k_logprobs: Tensor  # [tokens, k]: the current log-probs of the teacher's most likely tokens, with a gradient
    columns: Mapping[str, Tensor]  # the per-token columns that the samples have, such as `rollout_logprobs`
    lengths: Sequence[int]  # the trained tokens of each sample. Samples are whole under every parallel layout

    @property
    def ratio(self) -> Tensor:
        return bounded(self.logprobs - self.old_logprobs).exp()

    def over_samples(self, reduce: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        """Return for each token the result of `reduce`, such as `torch.mean`, on the values of its sample."""
        return torch.cat([reduce(part).expand(len(part)) for part in values.split(list(self.lengths))])


# The loss of each token, and metrics under any names. Each metric is logged as the mean of all its entries in the step.
LossOutput = tuple[Tensor, dict[str, Tensor]]
Loss = Callable[[LossInputs], LossOutput]


def ppo(inputs: LossInputs, settings: AlgorithmConfig) -> LossOutput:
    """Return PPO's clipped objective, -min(r A, clip(r) A)."""
    return _clipped(inputs.ratio, inputs.advantages, settings)


def gspo(inputs: LossInputs, settings: AlgorithmConfig) -> LossOutput:
    """Return PPO's objective with the geometric mean of a sample's ratios in place of each token's own.

    This is GSPO's token form, in which the gradient of a token's loss goes to that token only. It can thus be masked.
    """
    current = inputs.logprobs.detach()
    of_sample = bounded(inputs.over_samples(torch.mean, current - inputs.old_logprobs))
    return _clipped((of_sample + (inputs.logprobs - current)).exp(), inputs.advantages, settings)


def cispo(inputs: LossInputs, settings: AlgorithmConfig) -> LossOutput:
    """Return -min(r, cap) A log p, where only log p has a gradient."""
    ratio = inputs.ratio.detach()
    per_token = -ratio.clamp(max=settings.cispo_cap) * inputs.advantages * inputs.logprobs
    return per_token, {"clipped_share": (ratio > settings.cispo_cap) & (inputs.advantages != 0)}


def sapo(inputs: LossInputs, settings: AlgorithmConfig) -> LossOutput:
    """Return -(4 / tau) sigmoid(tau (r - 1)) A, whose gradient fades smoothly where PPO's would be clipped."""
    tau = torch.where(inputs.advantages > 0, settings.sapo_tau_pos, settings.sapo_tau_neg)
    return -4 / tau * torch.sigmoid(tau * (inputs.ratio - 1)) * inputs.advantages, {}


def dppo(inputs: LossInputs, settings: AlgorithmConfig) -> LossOutput:
    """Return -r A, or 0 where p - p_old is already beyond the threshold in the direction that A asks for."""
    moved = (inputs.logprobs.detach().exp() - inputs.old_logprobs.exp()) * inputs.advantages.sign()
    dropped = moved > settings.dppo_threshold
    return -inputs.ratio * inputs.advantages * ~dropped, {"clipped_share": dropped}


# By `algorithm.loss`.
POLICY_LOSSES = {"ppo": ppo, "gspo": gspo, "cispo": cispo, "sapo": sapo, "dppo": dppo}


def negative_log_likelihood(inputs: LossInputs) -> LossOutput:
    return -inputs.logprobs, {}


def reverse_kl(inputs: LossInputs) -> LossOutput:
    """Return KL(student, teacher), with both distributions renormalised over the teacher's most likely tokens."""
    student, teacher = inputs.top_k_logprobs.log_softmax(-1), inputs.columns["teacher_logits"].log_softmax(-1)
    return (student.exp() * (student - teacher)).sum(-1), {}


def bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def _clipped(ratio: Tensor, advantages: Tensor, settings: AlgorithmConfig) -> LossOutput:
    highest = 1 + (settings.clip_high or settings.clip)
    # A clip acts only once the ratio has moved far enough in the direction that the advantage asks for.
    clipped = torch.where(advantages > 0, ratio.clamp(max=highest), ratio.clamp(1 - settings.clip, settings.dual_clip))
    return -clipped * advantages, {"clipped_share": (clipped != ratio) & (advantages != 0)}
