"""Decides, for partial rollouts, when generation may stop and which groups then join the batch.

Every rank has the same table and makes the same decisions. They depend only on counts of tokens, groups and steps.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from trainer.config import Config
from trainer.records.samples import End
from trainer.rollout.episode import Episode
from trainer.runtime.distributed import ControlGroup


@dataclass(frozen=True)
class SlotTable:
    """The groups that have been started, with one entry for each slot."""

    step: np.ndarray  # in which the group was started, or 0 if the slot is free
    round: np.ndarray  # within that step
    finished: np.ndarray
    tokens: np.ndarray  # the most that one of its episodes has sampled in the current round
    healthy: np.ndarray  # whether one of its episodes has not failed

    @classmethod
    def of(cls, episodes: Sequence[Episode], slots: int, world: ControlGroup) -> Self:
        """Put the table together from the episodes of all ranks. This is collective."""
        own = np.zeros((slots, 5), np.int32)
        for episode in episodes:
            row = (*episode.label[1:], episode.unfinished, episode.round_tokens, episode.end is not End.FAILED)
            own[episode.sample.group] = np.maximum(own[episode.sample.group], row)
        step, round, unfinished, tokens, healthy = world.max_of_array(own).T
        return cls(step, round, (step > 0) & (unfinished == 0), tokens, healthy > 0)

    @property
    def free(self) -> np.ndarray:
        return np.flatnonzero(self.step == 0)

    @property
    def oldest_finished(self) -> np.ndarray:
        """Return the slots of the finished groups, the oldest first."""
        slots = np.flatnonzero(self.finished)
        return slots[np.lexsort((self.round[slots], self.step[slots]))]

    def to_fill(self, config: Config, step: int) -> list[int]:
        """Return the free slots that get a new prompt. No more groups are started than the run can still train on."""
        free, settings = self.free, config.algorithm
        count = len(free)
        if not settings.dynamic_sampling:
            room = settings.prompts_per_step * (config.train.steps - step + 1) - (len(self.step) - count)
            count = min(count, max(room, 0))
        return list(free[np.arange(count) * len(free) // max(count, 1)].tolist())  # spread evenly over the ranks

    def is_ready(self, config: Config, step: int) -> bool:
        """Return whether a batch's worth of groups has finished, and so has every group that cannot wait any longer.

        A step trains on `prompts_per_step` groups. So of the groups that were started up to some step, all but that
        many for each step until their deadline must be trained on now.
        """
        size = config.algorithm.prompts_per_step
        # Failures tend to finish first. Only the other groups can tell whether the environment is broken.
        if self.healthy.any() and not (self.healthy & self.finished).any():
            return False
        for started in np.unique(self.step[self.step > 0]):
            old = (self.step > 0) & (self.step <= started)
            due = np.count_nonzero(old) - size * (started + config.rollout.max_lag - step)
            if np.count_nonzero(old & self.finished) < min(due, size):
                return False
        return bool(np.count_nonzero(self.finished) >= size)

    def tokens_for(self, groups: int) -> int:
        """Return how many tokens per episode it took in this round until that many groups had finished."""
        return int(np.sort(self.tokens[self.finished])[groups - 1])


def allowances(expected: int) -> Iterator[int]:
    """Yield how many more tokens each episode may sample before the ranks count the finished groups again.

    The first is what the last round has needed, and each later one adds a quarter. Small ones would keep stopping the
    engine, and large ones would leave it with few sequences.
    """
    total = 0
    while True:
        tokens = math.ceil(total / 4) or expected
        total += tokens
        yield tokens
