"""The tokens that top-p or top-k sampling has left to sample from, at each position of a response."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np


class KeptSets(NamedTuple):
    """A set of token ids for each position. The sets differ in size, so they lie end to end in one array."""

    sizes: np.ndarray  # [positions]; 0 at a token that was not sampled
    tokens: np.ndarray

    @classmethod
    def of(cls, sets: Sequence[Any]) -> Self:
        return cls(np.fromiter(map(len, sets), np.int32), np.concatenate([(), *sets], dtype=np.int32, casting="unsafe"))

    @classmethod
    def joined(cls, parts: Sequence["KeptSets"]) -> Self:
        return cls(np.concatenate([part.sizes for part in parts]), np.concatenate([part.tokens for part in parts]))

    def at(self, positions: Any) -> Self:
        """Return the sets at some positions, which are given as a slice or as increasing indices."""
        wanted = np.zeros(len(self.sizes), bool)
        wanted[positions] = True
        return type(self)(self.sizes[wanted], self.tokens[wanted.repeat(self.sizes)])
