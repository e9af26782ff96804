"""Decides whether a series of rewards has risen by more than its noise."""

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise

MIN_RISE = 0.05  # a smaller rise counts as none, however steady it is
FIRST_STEPS = 10
NOISE_STEPS = 20
PEAK_STEPS = 5  # the peak is the highest mean of this many rewards in a row


def is_rising(rewards: Sequence[float]) -> bool:
    """Return whether the line through the rewards climbs by `MIN_RISE`, and by two standard errors."""
    if (count := len(rewards)) < 3:
        return False
    slope, intercept = statistics.linear_regression(range(count), rewards)
    residual = sum((reward - intercept - slope * index) ** 2 for index, reward in enumerate(rewards)) / (count - 2)
    error = math.sqrt(residual / (count * statistics.pvariance(range(count))))
    return slope * (count - 1) >= MIN_RISE and slope > 2 * error


def risen_from(rewards: Sequence[float], recent: int) -> float | None:
    """Return the reward at the start, if the last `recent` rewards are clearly above it and have not fallen back."""
    if (recent := min(recent, len(rewards) - 1)) < 2:
        return None
    last, earlier = rewards[-recent:], rewards[:-recent]
    now = statistics.fmean(last)
    noise = math.sqrt(statistics.fmean((after - before) ** 2 for before, after in pairwise(last)) / 2)
    # A few differences may all be small by chance. Unlike a mean, the median of more is not raised by one real jump.
    noise = max(noise, statistics.median(abs(after - before) for before, after in pairwise(rewards[-NOISE_STEPS:])))
    peak = max(statistics.fmean(rewards[index : index + PEAK_STEPS]) for index in range(len(earlier)))
    # A task may be learned in one step or in hundreds, so the start is tried at every length.
    for count in range(1, min(len(earlier), FIRST_STEPS) + 1):
        start, error = statistics.fmean(earlier[:count]), noise * math.sqrt(1 / count + 1 / len(last))
        if now - start >= max(MIN_RISE, 3 * error) and peak - now <= (peak - start) / 4 + 2 * noise:
            return start
    return None
