"""The loggers for W&B and MLflow. Each keeps an uploader running, in a process of its own.

The uploader reads the run's record, so a step hands it nothing and never waits for it. One that fails is replaced,
and the new one begins at the step that the tracker lacks.
"""

import contextlib
import dataclasses
import json
import os
import shlex
import subprocess
import sys
import threading
import time
from pathlib import Path

from trainer.config.log import TrackerSettings
from trainer.core.signals import STOP_SIGNALS
from trainer.tracking.base import Ending, Logger, Start
from trainer.tracking.destination import Description

PROGRAM = "trainer.tracking.upload"
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 15.0, 300.0  # before an uploader that has failed is replaced
# How long the end of an attempt waits for the tracker. By then, the checkpoint has been saved.
WAIT_SECONDS = {"completed": 60.0, "stopped": 20.0, "failed": 20.0}


class UploadingLogger(Logger):
    """Runs the uploader of one tracker, or does nothing if the run does not use that tracker."""

    def __init__(self, start: Start, tracker: TrackerSettings) -> None:
        self._config, self._attempt, self._tracker = start.config, start.attempt, tracker
        self._lock = threading.RLock()  # for the process, the ending and what has been said
        self._process: subprocess.Popen[str] | None = None
        self._connected = False  # whether that process has reached the tracker
        self._ending: Ending | None = None
        self._ended = threading.Event()
        self._deadline = float("inf")
        self._said: set[str] = set()
        self._thread = threading.Thread(target=self._supervise, daemon=True, name=tracker.key)
        if tracker.mode_in(os.environ) != "disabled":
            run = Description.of(start.config, start.config.run_dir, start.attempt.ranks)
            self._opening = f"{json.dumps(dataclasses.asdict(run))}\n{start.config.log.model_dump_json()}\n"
            self._thread.start()

    def end(self, ending: Ending) -> None:
        with self._lock:
            self._ending = ending
            self._deadline = time.monotonic() + min(WAIT_SECONDS[ending], 60 * self._config.watchdog.minutes / 2)
            self._pass_on_ending()
        self._ended.set()

    def close(self) -> None:
        if not self._ending:
            self.end("completed")
        if self._thread.is_alive():
            self._thread.join(self._deadline - time.monotonic())
        with self._lock:
            if self._thread.is_alive():
                self._report("error", "it did not answer in time")
                if self._process:
                    self._process.kill()

    def _supervise(self) -> None:
        pause = FIRST_PAUSE_SECONDS
        while time.monotonic() < self._deadline:
            began_after_end, self._connected = self._ended.is_set(), False
            try:
                code = self._run_uploader()
            except OSError as error:
                code = 1
                self._report("error", f"its uploader cannot start: {error}")
            if code == 0:
                return
            if -code in STOP_SIGNALS:  # a preemption signals every process of the job
                continue
            self._report("error", f"its uploader ended with code {code}")
            if began_after_end or (self._ended.is_set() and not self._connected):
                return
            self._ended.wait(pause)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)

    def _run_uploader(self) -> int:
        """Run one uploader to its end, and return its exit code."""
        paths = filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", PROGRAM, "--follow", self._tracker.key],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # the clients' own messages repeat, and may quote credentials
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
            text=True,
            errors="backslashreplace",
        )
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError), process:
            process.stdin.write(self._opening)
            process.stdin.flush()
            with self._lock:
                self._process = process
                self._pass_on_ending()
            for line in process.stdout:
                kind, _, text = line.rstrip("\n").partition(" ")
                self._connected |= kind == "place"
                self._report(kind, text)
            with self._lock:
                self._process = None
        return process.wait()

    def _pass_on_ending(self) -> None:
        if self._ending and self._process and self._process.stdin:
            with contextlib.suppress(BrokenPipeError):
                print(self._ending, file=self._process.stdin, flush=True)

    def _report(self, kind: str, text: str) -> None:
        """Tell the user where the run is, or what is wrong. Each kind of report is made once in an attempt."""
        with self._lock:
            if kind in self._said:
                return
            self._said.add(kind)
        key, title = self._tracker.key, self._tracker.title
        if kind == "place":
            self._attempt.say(f"{title}: logging to {text}")
        elif kind == "problem":
            self._attempt.notice(f"log.{key}: {title} {text}")
        elif kind == "error":
            self._attempt.notice(
                f"log.{key}: {title} is not getting the metrics ({text}). Training is not affected, and the job keeps "
                "trying while it runs. If steps are missing afterwards, run "
                f"`python -m {PROGRAM} {shlex.quote(str(self._config.run_dir))}`"
            )


class WandbLogger(UploadingLogger):
    def __init__(self, start: Start) -> None:
        super().__init__(start, start.config.log.wandb)


class MlflowLogger(UploadingLogger):
    def __init__(self, start: Start) -> None:
        super().__init__(start, start.config.log.mlflow)
