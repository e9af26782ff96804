"""Group-relative advantages, and the penalty for length."""

import statistics
from collections.abc import Sequence

from trainer.config import AlgorithmConfig

EPSILON = 1e-6


def group_advantages(rewards: Sequence[float | None], algorithm: AlgorithmConfig) -> list[float]:
    """For the answers to one drawn prompt: (reward - baseline) / (sample deviation + 1e-6).

    `statistics` is exact: equal rewards give exactly 0. A faulted reward (None) is left out and gets no advantage.
    """
    scored = [reward for reward in rewards if reward is not None]
    if len(set(scored)) < 2:
        return [0.0] * len(rewards)
    # A reward less the mean of the others is n / (n - 1) times that reward less the mean of all.
    scale = len(scored) / (len(scored) - 1) if algorithm.baseline == "leave_one_out" else 1.0
    if algorithm.divide_by_std:
        scale /= statistics.stdev(scored) + EPSILON
    mean = statistics.mean(scored)
    return [0.0 if reward is None else (reward - mean) * scale for reward in rewards]


def overlong_penalty(length: int, limit: int, algorithm: AlgorithmConfig) -> float:
    """It grows evenly over the last tokens before `limit`."""
    span = algorithm.overlong_tokens or max(limit // 5, 1)
    return algorithm.overlong_penalty * max(length - (limit - span), 0) / span
