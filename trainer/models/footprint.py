"""How many sequences of a model with recurrent layers vLLM can run at once on one GPU.

vLLM refuses to start if `max_num_seqs` is above the number of blocks in its cache, which it knows only once it has
started. Even the shortest sequence takes several blocks, so a limit that counts them all costs no speed, and it leaves
a wide margin for the memory that is not counted here.
"""

from dataclasses import dataclass
from typing import Self

from trainer.models.architecture import Architecture
from trainer.models.parallel import RolloutLayout


@dataclass(frozen=True)
class Footprint:
    """The bytes that one rank of vLLM needs."""

    weights: int
    sequence: int  # of one token, with one copy of its recurrent states

    @classmethod
    def of(cls, model: Architecture, layout: RolloutLayout, itemsize: int) -> Self | None:
        """Return the footprint of a model with recurrent layers, and None for any other."""
        if not model.recurrent:
            return None
        numbers = sum(region.size for weight in model.weights for region in layout.shares(weight, 0))
        return cls(itemsize * numbers, model.cached_bytes(layout.tp, itemsize, 1, state_copies=1))

    def most_sequences(self, memory: float) -> int:
        """Return the most sequences that fit into this many bytes beside the weights, but at least one."""
        return max(int(memory - self.weights) // self.sequence, 1)
