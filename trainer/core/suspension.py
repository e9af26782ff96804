"""Measures time limits without the time for which Slurm has suspended the job. The system's clocks all include it."""

import signal
import time
from collections.abc import Iterator

SLICE_SECONDS = 0.25


def slices(seconds: float) -> Iterator[float]:
    """Yield short waits that add up to `seconds`. However long a suspension is, it uses up only one of them."""
    while seconds > 0:
        yield min(seconds, SLICE_SECONDS)
        seconds -= SLICE_SECONDS


class AwakeClock:
    """A clock that leaves out each suspension, along with the time from its last reading until then.

    It handles SIGCONT, so a process can have only one, in its main thread.
    """

    def __init__(self) -> None:
        self.suspensions = 0
        self._skipped, self._read_at = 0.0, time.monotonic()
        signal.signal(signal.SIGCONT, self._continue)
        signal.siginterrupt(signal.SIGCONT, False)

    def now(self) -> float:
        self._read_at = time.monotonic()
        return self._read_at - self._skipped

    def _continue(self, number: int, frame: object) -> None:
        before, self._read_at = self._read_at, time.monotonic()
        self._skipped += self._read_at - before
        self.suspensions += 1
