"""The ranks of one vLLM replica each run the whole scheduler, so all must make the same calls in the same order."""

import time
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist

AGREEMENT_SECONDS = 0.25
MAX_STEPS_UNAGREED = 32  # since steps can suddenly get slower


class Replica:
    def __init__(self, group: dist.ProcessGroup) -> None:
        """`group` is over gloo."""
        self._group = group
        self._size = dist.get_world_size(group)

    def pool[T](self, own: Sequence[T]) -> list[T]:
        """Every rank's items."""
        if self._size == 1:
            return list(own)
        parts: list[Sequence[T]] = [()] * self._size
        dist.all_gather_object(parts, own, group=self._group)
        return [item for part in parts for item in part]

    def steps(self, keep_going: Callable[[], bool]) -> Iterator[None]:
        """Yields equally often on every rank, until shortly after `keep_going()` was false on any."""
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
