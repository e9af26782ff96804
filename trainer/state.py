"""Where a run stands. With the policy's tensors and the samples, this is all that a checkpoint holds.

There is no generator state to keep: every random stream is derived from the seed and these counters.
"""

from dataclasses import dataclass, field


@dataclass
class Underway:
    """The part of the next step that is already done."""

    prompts: list[int]  # rows of the training data, in the order drawn
    skipped_prompts: int
    rewards: list[float | None] | None = None  # by sample id, once scored; None for a fault
    updates: int = 0
    sums: dict[str, float] = field(default_factory=dict)  # over all ranks, for the step's metrics


@dataclass
class State:
    step: int = 0  # finished steps, which is also the learning-rate clock
    position: int = 0  # in the stream of prompts
    optimizer_updates: int = 0
    mismatched_steps: int = 0  # in a row, above train.max_prob_error
    underway: Underway | None = None
    seconds: dict[str, float] = field(default_factory=dict)  # by phase, spent on the next step

    @property
    def stage(self) -> int:
        """Within the next step: 0 not begun, 1 generated, 2 scored, and one more for each update."""
        return 0 if self.underway is None else 1 + (self.underway.rewards is not None) + self.underway.updates
