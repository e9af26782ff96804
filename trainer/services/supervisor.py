"""Keeps one copy of a service running, and tells the ranks that use it whether it is there."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainer.core.attempt import Attempt
from trainer.core.errors import FatalError
from trainer.services import ports
from trainer.services.board import Board, State
from trainer.services.launch import Launch
from trainer.services.process import ServiceProcess

TICK_SECONDS = 0.05
TRUST_SECONDS = 10  # between two checks of the `ready` path, as long as no call fails
RESTART_PAUSE_SECONDS = 0.5
STEADY_SECONDS = 600  # after which a service's earlier deaths no longer count
CLOSED_CONNECTION_SECONDS = 65  # for which the kernel remembers one
EXIT_SECONDS = 3  # between TERM and KILL, when the run ends


class Supervisor:
    """Runs in a thread of the rank that hosts the service. It restarts nothing once `stopping()` is true."""

    def __init__(self, launch: Launch, log: Path, board: Board, attempt: Attempt, stopping: Callable[[], bool]) -> None:
        self._launch, self._log, self._board, self._stopping = launch, log, board, stopping
        self._speaker = replace(attempt, rank=0)
        self._who = f"services.{launch.name} on {attempt.node}"
        self._state, self._doubts = State(), 0
        self._closed = threading.Event()
        board.publish(self._state)
        self._thread = threading.Thread(target=self._run, daemon=True, name=f"service-{launch.name}")
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        try:
            self._keep_running()
        except Exception as error:
            problem = str(error) if isinstance(error, FatalError) else f"{type(error).__name__}: {error}"
            with contextlib.suppress(RuntimeError):  # the store goes with rank 0
                self._publish(ready=False, error=f"{self._who}: cannot be started ({problem})")

    def _keep_running(self) -> None:
        name, allowed, deaths = self._launch.name, self._launch.settings.max_restarts, 0
        while True:
            began, process = time.monotonic(), ServiceProcess(self._launch, self._log)
            try:
                problem = process.wait_until_ready(lambda: not self._closed.is_set())
                if served := not problem:
                    self._tell_ready(time.monotonic() - began)
                    began, problem = time.monotonic(), self._watch(process)
                    deaths = deaths if time.monotonic() - began < STEADY_SECONDS else 0
            finally:
                process.stop(EXIT_SECONDS * self._closed.is_set())
            # The signal that warns of a preemption ends the service too, perhaps just before it reaches the rank.
            if self._closed.wait(RESTART_PAUSE_SECONDS) or self._stopping():
                return
            if (deaths := deaths + 1) > allowed or (process.timed_out and not served):
                often = f" It has ended {deaths} time(s), with max_restarts={allowed}." * (deaths > allowed)
                remedy = f"Read `logs RUN --service {name}`, and after mending a script, resume with --refresh-code."
                self._publish(error=f"{self._who}: {problem}.{often} {remedy} {process.last_words()}")
                return
            self._speaker.notice(f"{self._who}: {problem}, and is restarted ({deaths} of {allowed})")
            if not served and "address already in use" in process.last_words().lower():
                self._wait_for_port()

    def _watch(self, process: ServiceProcess) -> str:
        """Answer the ranks' questions for as long as the service is there, and return what has ended that."""
        problem, probed = "", time.monotonic()
        while not self._closed.wait(TICK_SECONDS):
            questions = self._board.questions()
            if questions > self._state.answered and self._is_in_doubt(probed):
                problem = process.wait_until_ready(lambda: not self._closed.is_set(), listened=True)
                probed = time.monotonic()
            if problem or not process.listens:
                self._publish(epoch=self._state.epoch + 1, ready=False)
                return problem or process.wait_for_end()
            if questions > self._state.answered:
                self._publish(answered=questions)
        return ""

    def _is_in_doubt(self, probed: float) -> bool:
        """Return whether a call has failed since the last probe, or that probe is old.

        A service that hangs need not make any call fail: a tool's time-out is an ordinary result, and a reward may
        catch its own.
        """
        before, self._doubts = self._doubts, self._board.doubts()
        return self._doubts > before or bool(self._launch.settings.ready and time.monotonic() - probed > TRUST_SECONDS)

    def _tell_ready(self, seconds: float) -> None:
        port = self._launch.port
        self._speaker.say(f"{self._who} is ready on port {port}, after {seconds:.0f} s")
        if not self._state.epoch and ports.is_exposed(port):
            self._speaker.notice(
                f"{self._who}: listens beyond loopback, so other machines can reach it without a token; make it "
                f"listen on {ports.LOOPBACK}"
            )
        self._publish(epoch=self._state.epoch + 1, ready=True)

    def _wait_for_port(self) -> None:
        """Wait until a server that does not set SO_REUSEADDR can bind the port again."""
        for _ in range(CLOSED_CONNECTION_SECONDS):
            if ports.is_free(self._launch.port) or self._closed.wait(1):
                return

    def _publish(self, **changes: Any) -> None:
        self._state = replace(self._state, **changes)
        self._board.publish(self._state)
