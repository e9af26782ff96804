"""Group-relative advantages, and the penalty for overlong responses."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from trainer.config import AlgorithmConfig

EPSILON = 1e-6


class Outcome(NamedTuple):
    """What is known about a response when its group is compared."""

    reward: float | None  # None if the reward function failed
    length: int  # in tokens
    truncated: bool


def penalised(outcomes: Sequence[Outcome], settings: AlgorithmConfig, limit: int) -> list[Outcome]:
    """Return the outcomes with the overlong penalty taken off each reward."""
    return [
        each._replace(reward=each.reward - overlong_penalty(each.length, limit, settings))
        if each.reward is not None
        else each
        for each in outcomes
    ]


def of_outcomes(outcomes: Sequence[Outcome], settings: AlgorithmConfig) -> list[float]:
    return group_advantages([each.reward for each in outcomes], settings)


def group_advantages(rewards: Sequence[float | None], settings: AlgorithmConfig) -> list[float]:
    """Return (reward - baseline) / (sample standard deviation + 1e-6) for the responses to one prompt.

    A missing reward is left out of both, and gets the advantage 0. `statistics` computes exactly, so that equal rewards
    give exactly 0.
    """
    scored = [reward for reward in rewards if reward is not None]
    if len(set(scored)) < 2:
        return [0.0] * len(rewards)
    # A reward minus the mean of the others is n / (n - 1) times that reward minus the mean of all.
    scale = len(scored) / (len(scored) - 1) if settings.baseline == "leave_one_out" else 1.0
    if settings.divide_by_std:
        scale /= statistics.stdev(scored) + EPSILON
    mean = statistics.mean(scored)
    return [0.0 if reward is None else (reward - mean) * scale for reward in rewards]


def overlong_penalty(length: int, limit: int, settings: AlgorithmConfig) -> float:
    """Return DAPO's length penalty, which grows linearly over the last tokens before `limit`."""
    span = settings.overlong_tokens or max(limit // 5, 1)
    return settings.overlong_penalty * max(length - (limit - span), 0) / span
