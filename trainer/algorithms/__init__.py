"""The algorithms. Each is a loss, and for reinforcement learning also a rule that turns rewards into advantages."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trainer.algorithms import advantages, corrections, custom, losses
from trainer.algorithms.advantages import Outcome
from trainer.config import Config
from trainer.environments.specs import Source, unchanged
from trainer.records import algorithm_code


@dataclass(frozen=True)
class Algorithm:
    """What is learned from a batch. Both functions are pure, and know nothing of ranks or micro-batches."""

    loss: losses.Loss
    # The advantages of one group's responses, from their outcomes. Without it, responses are not scored for training.
    advantages: Callable[[Sequence[Outcome]], list[float]] | None = None
    needs_reference: bool = False  # whether the loss reads the column `reference_logprobs`
    # A sample with advantage 0 then gets no backward pass. That is right only if its loss has no gradient.
    skip_zero_advantage: bool = False


def _policy_gradient(config: Config, source: Source) -> Algorithm:
    settings = config.algorithm
    own = algorithm_code.targets(settings, source)
    if "loss" in own:
        loss = functools.partial(custom.loss, function=custom.UserFunction(own["loss"], settings.loss_kwargs))
    else:
        loss = functools.partial(losses.POLICY_LOSSES[settings.loss], settings=settings)
    if "advantage" in own:
        function = custom.UserFunction(own["advantage"], settings.advantage_kwargs)
        rule = functools.partial(custom.advantages, function=function)
    else:
        rule = functools.partial(advantages.of_outcomes, settings=settings)
    limit = config.response_tokens("train")
    return Algorithm(
        loss=functools.partial(corrections.corrected, loss=loss, settings=settings),
        advantages=lambda outcomes: rule(advantages.penalised(outcomes, settings, limit)),
        needs_reference=settings.needs_reference,
        skip_zero_advantage=not (settings.kl_coef or settings.entropy_coef or settings.custom_loss),
    )


# By `algorithm.name`.
ALGORITHMS: dict[str, Callable[[Config, Source], Algorithm]] = {
    "grpo": _policy_gradient,
    "dapo": _policy_gradient,
    "sft": lambda *_: Algorithm(losses.negative_log_likelihood),
    "distillation": lambda *_: Algorithm(losses.reverse_kl),
}


def from_config(config: Config, source: Source = unchanged) -> Algorithm:
    """Return the run's algorithm. `source` maps the file of a user's function to the copy that is to be loaded."""
    return ALGORITHMS[config.algorithm.name](config, source)
