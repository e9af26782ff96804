"""Group-relative advantages."""

import statistics
from collections.abc import Sequence
from itertools import batched

EPSILON = 1e-6


def group_advantages(rewards: Sequence[float | None], group_size: int) -> list[float]:
    """(reward - group mean) / (group sample deviation + 1e-6), for consecutive groups of `group_size`.

    Groups go by position, so two draws of one prompt never mix. `statistics` is exact: equal rewards give exactly 0.
    A faulted reward (None) is left out of its group's statistics and gets no advantage.
    """
    advantages: list[float] = []
    for group in batched(rewards, group_size):
        scored = [reward for reward in group if reward is not None]
        mean, deviation = (statistics.mean(scored), statistics.stdev(scored)) if len(scored) > 1 else (0.0, 0.0)
        advantages += [
            0.0 if reward is None or not deviation else (reward - mean) / (deviation + EPSILON) for reward in group
        ]
    return advantages
