"""The algorithms. Each is a loss, and for reinforcement learning also a rule that turns rewards into advantages."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trainer.algorithms import losses
from trainer.algorithms.advantages import Outcome, penalised_advantages
from trainer.config import Config


@dataclass(frozen=True)
class Algorithm:
    """What is learned from a batch. Both functions are pure, and know nothing of ranks or micro-batches."""

    loss: losses.Loss
    # The advantages of one group's responses, from their outcomes. Without it, responses are not scored for training.
    advantages: Callable[[Sequence[Outcome]], list[float]] | None = None
    needs_reference: bool = False  # whether the loss reads the column `reference_logprobs`
    # A sample with advantage 0 then gets no backward pass. That is right only if its loss has no gradient.
    skip_zero_advantage: bool = False


def _policy_gradient(config: Config) -> Algorithm:
    settings = config.algorithm
    return Algorithm(
        loss=functools.partial(losses.policy_gradient, settings=settings),
        advantages=functools.partial(penalised_advantages, settings=settings, limit=config.response_tokens("train")),
        needs_reference=settings.kl_coef > 0,
        skip_zero_advantage=settings.kl_coef == 0,
    )


# By `algorithm.name`.
ALGORITHMS: dict[str, Callable[[Config], Algorithm]] = {
    "grpo": _policy_gradient,
    "dapo": _policy_gradient,
    "sft": lambda config: Algorithm(losses.negative_log_likelihood),
    "distillation": lambda config: Algorithm(losses.reverse_kl),
}


def from_config(config: Config) -> Algorithm:
    return ALGORITHMS[config.algorithm.name](config)
