"""Tracks this rank's phase, whether it has been asked to stop, and whether the job still advances.

It imports no torch, so it is already listening when the engines' slow imports begin.
"""

import contextlib
import math
import os
import signal
import socket
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from trainer.core.attempt import EXIT_STOPPED, Attempt
from trainer.core.errors import FatalError
from trainer.core.signals import STOP_SIGNALS
from trainer.runtime import hang

TICK = 0.25  # seconds between the watchdog's checks
REJOINED = 1 << 32  # the count of phases jumps to a multiple of this where training and generator ranks meet
DEADLINE_SLACK = 5.0
QUIET_SECONDS = 60  # after this long without an advance, a rank checks whether another rank's watchdog has fired
PAUSE_SECONDS = 2.0  # a longer wait for the watchdog's next check means that the process did not run
# SIGTSTP comes 2 s before a job is suspended. These checks cover that time, and the first seconds after it continues.
SUSPENSION_TICKS = 40


class Monitor:
    """One rank's phase timer, stop flag and watchdog."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.stop_requested = False
        self.stop_code = EXIT_STOPPED  # with which the process ends after a stop
        self.timeout = math.inf  # seconds without an advance on any rank
        self.save_seconds = 0.0
        self.seconds: dict[str, float] = defaultdict(float)  # by phase, since the caller last cleared it
        self.current = "start-up"
        self.interrupted: set[str] = set()  # the phases that an exception has ended
        # Each is called with a phase's name, and its result is entered around the phase, as a profiler needs.
        self.phase_observers: list[Callable[[str], contextlib.AbstractContextManager[Any]]] = []
        self.on_suspension: Callable[[bool], None] = lambda _: None  # True as one begins, and False as it ends
        self.phases = 0  # entered so far; every rank goes through the same ones
        self.heartbeats = 0  # within the current phase
        self.nodes: list[str] = []  # by rank, so that the node of a rank that stops answering can be named
        self._nothing_to_save = True
        self._last_advance = self._last_poll = time.monotonic()
        self._longest_poll_gap = 0.0
        self._heartbeat_unshared = False
        self._closed = threading.Event()
        self._relay: threading.Thread | None = None
        self._relay_tick = TICK * (1 + attempt.ranks / 128)

    def start(self) -> None:
        """Listen for signals. The socket wakes our thread even while the main one is inside a collective."""
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._woken.settimeout(TICK)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: setattr(self, "stop_requested", True))
        signal.signal(signal.SIGCONT, lambda *_: setattr(self, "_last_poll", time.monotonic()))
        signal.siginterrupt(signal.SIGCONT, False)
        if self.attempt.folder:  # without the batch script, this signal is a terminal's Ctrl-Z, and must stop the rank
            signal.signal(signal.SIGTSTP, lambda *_: None)
            signal.siginterrupt(signal.SIGTSTP, False)
        threading.Thread(target=self._watch, daemon=True, name="watchdog").start()

    def connect(self, store: Any) -> None:
        """Share advances and stop requests with the other ranks, through a torch store of our own."""
        self._relay = threading.Thread(target=self._share, args=(store,), daemon=True, name="relay")
        self._relay.start()

    def disconnect(self) -> None:
        self._closed.set()
        if self._relay:
            self._relay.join()

    @contextlib.contextmanager
    def phase(self, name: str, *, nothing_to_save: bool = False) -> Iterator[None]:
        """Time a phase. With `nothing_to_save`, a stop request during it ends the process at once."""
        if self._nothing_to_save:
            self._last_poll = time.monotonic()
        self.current, self._nothing_to_save = name, nothing_to_save
        self.enter()
        started = time.monotonic()
        try:
            with contextlib.ExitStack() as observers:
                for observer in self.phase_observers:
                    observers.enter_context(observer(name))
                yield
        except Exception:
            self.interrupted.add(name)
            raise
        self.seconds[name] += time.monotonic() - started

    def enter(self) -> None:
        """Mark a point that every rank passes, such as a collective."""
        self.phases += 1
        self.heartbeats = -1
        self.heartbeat()

    def rejoin(self) -> None:
        """Mark a point where training and generator ranks meet, after each side has passed phases of its own."""
        self.phases += REJOINED - self.phases % REJOINED
        self.enter()

    @contextlib.contextmanager
    def waiting(self, name: str) -> Iterator[None]:
        """Time a phase that waits for other ranks. They watch for a stop, so its length does not widen `margin`."""
        self.should_stop()
        with self.phase(name):
            yield
        self._last_poll = time.monotonic()

    def heartbeat(self) -> None:
        """Tell the watchdog that this rank advances."""
        self.heartbeats += 1
        self._last_advance = time.monotonic()
        self._heartbeat_unshared = True

    def should_stop(self) -> bool:
        """Return whether a stop has been requested, and record the time since the last call."""
        now = time.monotonic()
        self._longest_poll_gap = max(self._longest_poll_gap, now - self._last_poll)
        self._last_poll = now
        return self.stop_requested

    def stop_with(self, error: FatalError) -> None:
        """Have all ranks save and stop, and record the attempt as failed. Any thread of any one rank may call this."""
        print(f"error: {error}", file=sys.stderr, flush=True)
        self.attempt.fail(error.cause, str(error), phase=self.current)
        self.stop_code, self.stop_requested = 1, True

    def keep_going(self) -> bool:
        """Report an advance, and return whether to continue. Inner loops call this."""
        self.heartbeat()
        return not self.should_stop()

    @property
    def margin(self) -> float:
        """Return the seconds that a stop may take: until the next call of `should_stop`, and then a save."""
        return 1.5 * (self.save_seconds + self._longest_poll_gap) + DEADLINE_SLACK

    def _watch(self) -> None:
        end_time, next_look, suspending, now = math.inf, 0.0, 0, time.monotonic()
        while True:
            with contextlib.suppress(TimeoutError):
                received = set(self._woken.recv(64))
                if received & set(STOP_SIGNALS):
                    self.stop_requested = True
                if signal.SIGTSTP in received:
                    # The backstop's clock runs on during a suspension, and the end time is put back by its length.
                    hang.disarm_backstop()
                    suspending, end_time = SUSPENSION_TICKS, math.inf
                    self.on_suspension(True)
                if signal.SIGCONT in received:
                    self.on_suspension(False)
            before, now, called = now, time.monotonic(), False
            if now - before > PAUSE_SECONDS:
                self._last_advance = min(self._last_advance + now - before, now)
            if suspending:
                suspending -= 1
            elif now >= next_look:
                next_look = now + 2
                # Without the store each rank has a clock of its own, and one that fires late must not seem dead.
                if now - self._last_advance > min(QUIET_SECONDS, self.timeout / 4):
                    called = hang.roll_call_has_begun(self.attempt)
                hang.arm_backstop(self.timeout)
                if self.attempt.rank == 0:
                    end_time = self.attempt.limits().get("end_time", end_time)
            if time.time() + self.margin > end_time and not self.stop_requested:
                self.attempt.say(f"the time limit is near, and stopping may take {self.margin:.0f} s")
                self.attempt.note("stopped", cause="time_limit")
                self.stop_requested = True
            if self.stop_requested and self._nothing_to_save:
                print(f"stopping in {self.current}, with nothing to save", flush=True)
                if self._relay:
                    time.sleep(3 * self._relay_tick)  # so that the other ranks hear of it
                os._exit(self.stop_code)
            if called or now - self._last_advance > self.timeout:
                hang.report_and_exit(
                    self.attempt, self.current, (self.phases, self.heartbeats), self.timeout, self.nodes
                )

    def _share(self, store: Any) -> None:
        # A rank that waits for a slower one is not hung: the clock restarts whenever any rank advances.
        seen = 0
        with contextlib.suppress(RuntimeError):  # the store goes with rank 0
            while not self._closed.wait(self._relay_tick):
                advanced, self._heartbeat_unshared = self._heartbeat_unshared, False
                total = store.add("advances", int(advanced))
                if total > seen:
                    seen, self._last_advance = total, time.monotonic()
                if store.add("stop", int(self.stop_requested)):
                    self.stop_requested = True
