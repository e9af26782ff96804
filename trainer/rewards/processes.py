"""Starts and kills the processes that run users' code, and copies what they print."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

import psutil

import trainer
from trainer.core import secrets
from trainer.rewards import MODULE_FOLDER, keeper

IMPORT_TIMEOUTS, LEAST_IMPORT_SECONDS = 10, 30  # importing a file may take this many times as long as a call
MAX_OUTPUT_BYTES = 2**20  # of all of a pool's workers, in one attempt
CLEAN_UP_SECONDS = 10


class Output:
    """Copies what the workers print to this process's standard output, until the limit is reached."""

    def __init__(self, who: str) -> None:
        self._who, self._left, self._lock = who, MAX_OUTPUT_BYTES, threading.Lock()

    def copy(self, stream: IO[bytes]) -> None:
        with stream:
            while self._left > 0 and (line := stream.readline(2**16)):
                with self._lock, contextlib.suppress(OSError):
                    self._write(os.fsencode(secrets.mask(os.fsdecode(line))).removesuffix(b"\n") + b"\n")
            while stream.read(2**16):
                pass

    def _write(self, line: bytes) -> None:
        if self._left > 0:
            self._left -= len(line)
            last = f"{self._who} has printed {MAX_OUTPUT_BYTES // 2**20} MiB, and the rest of its output is left out\n"
            os.write(1, line if self._left > 0 else last.encode())


class KeptProcess:
    """A Python process that runs `code`, which must begin with `keeper.fork_worker`. It inherits `descriptors`."""

    def __init__(
        self,
        code: str,
        arguments: Sequence[str],
        descriptors: Sequence[int],
        output: Output,
        defaults: Mapping[str, str] = {},
    ) -> None:
        """`defaults` are environment variables that apply unless this process has them."""
        path = [Path(trainer.__file__).parents[1], os.environ.get("PYTHONPATH"), MODULE_FOLDER]
        variables = {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(str(each) for each in path if each)}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", code, *arguments],
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**defaults, **os.environ, **variables},
            start_new_session=True,  # so that the keeper outlives a kill of the rank's process group
        )
        self.pid = self._process.pid
        self._copier = threading.Thread(target=output.copy, args=(self._process.stdout,), daemon=True)
        self._copier.start()

    def kill(self) -> int:
        """Kill the worker and every process that it has started. Return its exit code."""
        self._process.send_signal(keeper.END)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(CLEAN_UP_SECONDS)
        with contextlib.suppress(ProcessLookupError):  # something is left only if the keeper was killed, or is stuck
            os.killpg(self.pid, signal.SIGKILL)
        code = self._process.wait()
        self._copier.join(CLEAN_UP_SECONDS)
        return code


def activity(pid: int) -> tuple[set[tuple[int, int]], bool]:
    """Return the id of each running descendant with how often it has slept, and whether any is connected."""
    running, connected = set(), False
    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.status() == psutil.STATUS_RUNNING:
                running.add((process.pid, process.num_ctx_switches().voluntary))
            connected |= any(each.raddr for each in process.net_connections())
    return running, connected


def import_seconds(timeout: float) -> float:
    """Return how long importing a user's files may take, if a call may take `timeout`."""
    return max(IMPORT_TIMEOUTS * timeout, LEAST_IMPORT_SECONDS)


def ending(code: int) -> str:
    """Return in words how a process with this exit code has ended."""
    if code >= 0:
        return f"exited with status {code}"
    name = signal.Signals(-code).name if -code in signal.Signals else f"signal {-code}"
    return f"was killed by {name} ({signal.strsignal(-code)})"
