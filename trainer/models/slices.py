"""Slices of Hugging Face tensors: the unit that loading, checkpoints, weight sync and export all move."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class TensorSlice:
    """A rectangular part of a named tensor."""

    name: str
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def narrow(self, axis: int, start: int, end: int) -> "TensorSlice":
        """Return the part from `start` to `end` along one axis, in the full tensor's indices. It may be empty."""
        start, end = (min(max(at, self.offset[axis]), self._end[axis]) for at in (start, end))
        offset, shape = list(self.offset), list(self.shape)
        offset[axis], shape[axis] = start, end - start
        return TensorSlice(self.name, tuple(offset), tuple(shape))

    def overlap(self, other: "TensorSlice") -> "TensorSlice | None":
        """Return the intersection with another slice of the same tensor, or None if it is empty."""
        low = tuple(map(max, self.offset, other.offset))
        high = map(min, self._end, other._end)
        shape = tuple(end - start for start, end in zip(low, high, strict=True))
        return TensorSlice(self.name, low, shape) if min(shape) > 0 else None

    def index(self, within: "TensorSlice | None" = None) -> tuple[slice, ...]:
        """Return the index that selects this slice from the larger slice `within`, or from the full tensor."""
        origin = within.offset if within else (0,) * len(self.shape)
        return tuple(slice(at - o, at - o + n) for at, n, o in zip(self.offset, self.shape, origin, strict=True))

    @property
    def _end(self) -> tuple[int, ...]:
        return tuple(map(sum, zip(self.offset, self.shape, strict=True)))


@dataclass(frozen=True)
class FlatSlice(TensorSlice):
    """A slice whose elements are contiguous in a flattened parameter, beginning at `start`."""

    start: int

    def clip(self, low: int, high: int) -> Iterator[Self]:
        """Yield the slices that cover elements `low` to `high` of the parameter, with `start` counted from `low`."""
        first, last = max(low - self.start, 0), min(high - self.start, self.size)
        strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        while first < last:
            # Take the largest block of complete rows that begins at `first`.
            axis, stride = next((a, s) for a, s in enumerate(strides) if first % s == 0 and first + s <= last)
            at = [first // s % n for s, n in zip(strides, self.shape, strict=True)]
            rows = min((last - first) // stride, self.shape[axis] - at[axis])
            yield replace(
                self,
                offset=tuple(map(sum, zip(self.offset, at, strict=True))),
                shape=(1,) * axis + (rows, *self.shape[axis + 1 :]),
                start=self.start + first - low,
            )
            first += rows * stride
