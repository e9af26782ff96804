"""Where a run stands. With the policy's tensors and the samples, this is all that a checkpoint holds.

There is no generator state to keep: every random stream is derived from the seed and these counters.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass
class Underway:
    """The part of the next step that is already done."""

    rounds: int = 0  # of generation, scored and sifted
    fruitless_rounds: int = 0  # of those, before the run last gave up
    unscored: bool = False  # one more has been generated, and its samples follow the kept ones
    prompts: int = 0  # kept so far
    full: bool = False
    ahead: bool = False  # it was generated during the step before, and so belongs to that step's end
    updates: int = 0
    sums: dict[str, float] = field(default_factory=dict)  # over all ranks, for the step's metrics

    def add(self, sums: Mapping[str, float]) -> None:
        for name, value in sums.items():
            self.sums[name] = self.sums.get(name, 0.0) + value


@dataclass
class State:
    step: int = 0  # finished steps, which is also the learning-rate clock
    position: int = 0  # in the stream of prompts
    optimizer_updates: int = 0
    mismatched_steps: int = 0  # in a row, above train.max_prob_error
    gpu_seconds: float = 0.0  # spent on the finished steps, since the start or the fork
    evaluation: dict[str, float] = field(default_factory=dict)  # of the last finished step, if it had one
    underway: Underway = field(default_factory=Underway)
    seconds: dict[str, float] = field(default_factory=dict)  # by phase, spent on the next step

    @property
    def stage(self) -> int:
        """Within the next step: one for each round generated, one for each scored, and one for each update."""
        underway = self.underway
        return underway.updates + (0 if underway.ahead else 2 * underway.rounds + underway.unscored)
