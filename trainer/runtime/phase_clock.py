"""Measures where all of a rank's time goes, and keeps that in the attempt's phase log.

A thread appends the readings, also in the middle of a phase. So the loop never waits for the disk, and a rank that is
killed leaves all but the last moments of its life on record. This imports no torch, so that it can time the imports.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from trainer.core import files
from trainer.records.phase_log import BETWEEN, SHUTDOWN, START_UP, Position, Reading

# The pause between two writes is this share of the time so far, within these limits. A kill can lose that much.
PAUSE_SHARE, SHORTEST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.004, 0.25, 30


class PhaseClock:
    """One rank's seconds by phase, from its start to its exit. `observe` is a phase observer of the monitor."""

    def __init__(self) -> None:
        self._began, self._since = time.time(), time.monotonic()
        self._phase, self._seconds = START_UP, dict[str, float]()
        self._locate: Callable[[], Position] | None = None
        self._first: Position | None = None
        self._position: Position | None = None
        self._generators, self._suspended = 0, False
        self._unwritten: list[Reading] = []
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._writer: threading.Thread | None = None

    def record(self, path: Path, generators: int = 0) -> None:
        """Start to write the log. One rank does so for those that train, and one for those that only generate."""
        self._generators = generators
        self._writer = threading.Thread(target=self._write, args=(path,), daemon=True, name="phase-log")
        self._writer.start()

    @contextlib.contextmanager
    def working(self, locate: Callable[[], Position] | None = None) -> Iterator[None]:
        """Enclose what lies between start-up and shutdown. `locate` returns how far the run has come."""
        self._locate, self._first = locate, locate() if locate else None
        self._switch(BETWEEN)
        try:
            yield
        finally:
            self._switch(SHUTDOWN)

    @contextlib.contextmanager
    def observe(self, phase: str) -> Iterator[None]:
        outer = self._phase
        self._switch(phase)
        try:
            yield
        finally:
            self._switch(outer)

    def set_suspended(self, suspended: bool) -> None:
        """Stop or start counting. Slurm does not charge for the time for which it has suspended a job."""
        with self._lock:
            self._read()
            self._suspended = suspended

    def close(self) -> None:
        """Write the last reading."""
        self._closed.set()
        if self._writer:
            self._writer.join(LONGEST_PAUSE_SECONDS)  # a disk that hangs must not keep the rank from exiting

    def _switch(self, phase: str) -> None:
        """Begin to count for `phase`. If the run has advanced, keep a reading, which marks the work up to there."""
        with self._lock:
            before, self._position = self._position, self._locate() if self._locate else None
            reading, self._phase = self._read(), phase
            if self._writer and self._position != before:
                self._unwritten.append(reading)

    def _read(self) -> Reading:
        before, self._since = self._since, time.monotonic()
        if not self._suspended:
            self._seconds[self._phase] = self._seconds.get(self._phase, 0) + self._since - before
        return Reading(time.time(), self._began, dict(self._seconds), self._first, self._position, self._generators)

    def _write(self, path: Path) -> None:
        while True:
            with self._lock:
                now = self._read()._replace(ended=self._closed.is_set())
                readings, self._unwritten = [*self._unwritten, now], []
            with contextlib.suppress(OSError):  # as on a full disk; the account then shows the time as unattributed
                files.append_line(path, "\n".join(reading.to_line() for reading in readings))
                files.sync(path)
            if now.ended:
                return
            pause = PAUSE_SHARE * (now.unix - now.began)
            self._closed.wait(min(max(pause, SHORTEST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS))
