"""Samples, and which rank and update each belongs to."""

from dataclasses import dataclass
from itertools import pairwise


@dataclass
class Sample:
    """One answer, as the ids that were sampled: text is never encoded again."""

    id: int  # position in the step: prompt index * samples per prompt + sample index
    prompt: list[int]
    response: list[int]  # ends with the stop token, unless truncated
    rollout_logprobs: list[float]
    truncated: bool
    old_logprobs: list[float] | None = None
    reference_logprobs: list[float] | None = None

    def __len__(self) -> int:
        """Tokens that the model reads: the last one is only predicted."""
        return len(self.prompt) + len(self.response) - 1


def split(ids: range, parts: int) -> list[range]:
    """Consecutive runs whose lengths differ by at most one, the first never empty."""
    edges = [-(-len(ids) * part // parts) for part in range(parts + 1)]
    return [ids[start:end] for start, end in pairwise(edges)]


def shares(samples: int, updates: int, replica: int, replicas: int) -> list[range]:
    """One replica's sample ids for each update. An update's members do not depend on the number of replicas."""
    return [split(update, replicas)[replica] for update in split(range(samples), updates)]
