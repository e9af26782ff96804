"""Keeps the ranks of a vLLM replica in step. Each runs the whole scheduler, so all must make the same calls."""

import time
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist

AGREEMENT_SECONDS = 0.25
MAX_STEPS_UNAGREED = 32  # a limit, because steps can suddenly get slower


class Replica:
    """The ranks of one replica, joined by a gloo group. Its methods are collective."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._size = dist.get_world_size(group)

    def pool[T](self, own: Sequence[T]) -> list[T]:
        """Return the items of all ranks."""
        if self._size == 1:
            return list(own)
        parts: list[Sequence[T]] = [()] * self._size
        dist.all_gather_object(parts, own, group=self._group)
        return [item for part in parts for item in part]

    def any(self, *flags: bool) -> list[bool]:
        """Return, for each flag, whether it is set on any rank."""
        if self._size == 1:
            return list(flags)
        tensor = torch.tensor(flags, dtype=torch.uint8, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._group)
        return tensor.bool().tolist()

    def steps(self, keep_going: Callable[[], bool]) -> Iterator[None]:
        """Yield equally often on every rank, until shortly after `keep_going()` was false on any.

        The ranks agree on several steps at a time, because a collective for each step would slow down decoding.
        """
        while self._size == 1:
            if not keep_going():
                return
            yield
        wanted = int(keep_going())
        while count := self._least(wanted):
            started, willing = time.monotonic(), True
            for _ in range(count):
                yield
                willing &= keep_going()
            fitting = int(count * AGREEMENT_SECONDS / (time.monotonic() - started))
            wanted = min(max(fitting, 1), MAX_STEPS_UNAGREED) if willing else 0

    def _least(self, value: int) -> int:
        tensor = torch.tensor(value, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MIN, group=self._group)
        return int(tensor)
