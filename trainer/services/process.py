"""One start of a service: its processes, its log, and whether it answers."""

import contextlib
import http.client
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from trainer.core import secrets
from trainer.core.suspension import slices
from trainer.rewards import keeper
from trainer.rewards.processes import CLEAN_UP_SECONDS, ending
from trainer.services import ports
from trainer.services.launch import PACKAGE_ROOT, Launch

PROBE_SECONDS = 10
LAST_LINES, LAST_CHARACTERS = 10, 1200


class ServiceProcess:
    """Starts the service. Its processes are killed when the thread that has made this object ends."""

    def __init__(self, launch: Launch, log: Path) -> None:
        self._launch, self._log = launch, log
        self._symptom = ""
        self.timed_out = False
        description = launch.describe() | {"parent": os.getpid()}
        # Nothing masks the secrets that a service prints, so only the user may read its log.
        with open(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "wb", buffering=0) as output:  # noqa: PTH123
            with contextlib.suppress(OSError):
                output.write(f"slurm-rl: {time.strftime('%H:%M:%S')} starting on port {launch.port}\n".encode())
            self._log_start = output.tell()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "trainer.services.keeper"],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=launch.variables | {"PYTHONPATH": _with_trainer(launch)},
                start_new_session=True,  # so that the keeper outlives a kill of the rank's process group
            )
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as stream:
            stream.write(json.dumps(description).encode())

    @property
    def listens(self) -> bool:
        return self._process.poll() is None and ports.has_listener(self._launch.port)

    def wait_until_ready(self, keep_going: Callable[[], bool] = lambda: True, listened: bool = False) -> str:
        """Wait until the service answers, and return an empty string. Otherwise return what went wrong.

        With `listened`, the wait also ends when the service no longer listens.
        """
        minutes = self._launch.settings.start_minutes
        waits = slices(60 * minutes)
        for seconds in waits:
            began = time.monotonic()
            if self._answers(min(PROBE_SECONDS, 60 * minutes)):
                return ""
            if self._process.poll() is not None or (listened and not self.listens) or not keep_going():
                return self.wait_for_end()
            # A probe's time counts towards the limit. A suspension of the job counts for one probe at most.
            spent = min(time.monotonic() - began, PROBE_SECONDS)
            while (spent := spent - seconds) > 0:
                next(waits, None)
            time.sleep(seconds)
        self.timed_out = True
        problem = f"was not ready within services.{self._launch.name}.start_minutes={minutes:g} ({self._symptom})"
        elsewhere = [] if self.listens else ports.addresses_below(self._process.pid)
        return problem + f". It listens on {', '.join(elsewhere):.200} instead" * bool(elsewhere)

    def wait_for_end(self, seconds: float = 5) -> str:
        """Give a service that no longer listens time to print its error and exit. Return how it has ended."""
        try:
            code = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return "stopped listening on its port"
        return ending(code) + ", but must stay in the foreground" * (code == 0)

    def stop(self, seconds: float = 0) -> None:
        """Kill the service and every process that it has started, after giving it `seconds` to exit by itself."""
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            if seconds and self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGTERM)
                self._process.wait(seconds)
        self._process.send_signal(keeper.END)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(CLEAN_UP_SECONDS)
        with contextlib.suppress(ProcessLookupError):  # something is left only if the keeper was killed, or is stuck
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def last_words(self) -> str:
        """Return a sentence with the last lines that this start has printed, and then the lines themselves."""
        with contextlib.suppress(OSError), self._log.open("rb") as stream:
            stream.seek(max(self._log_start, stream.seek(0, os.SEEK_END) - (64 << 10)))
            text = secrets.mask(stream.read().decode(errors="replace"))
            if lines := [line.strip() for line in text.splitlines() if line.strip()]:
                return "Its last lines: " + " | ".join(lines[-LAST_LINES:])[-LAST_CHARACTERS:]
        return "It printed nothing"

    def _answers(self, seconds: float) -> bool:
        port, path = self._launch.port, self._launch.settings.ready
        # Asking the kernel could make the bind of a starting service fail, so this connects.
        with contextlib.closing(http.client.HTTPConnection(ports.LOOPBACK, port, timeout=seconds)) as connection:
            try:
                connection.connect()
                if not path:
                    return True
                connection.request("GET", path)
                with connection.getresponse() as response:
                    self._symptom = f"GET {path} gives the status {response.status}"
                    if response.length:
                        response.read(1 << 20)  # or the service may log a broken connection
                    return response.status < 400
            except ConnectionRefusedError:
                self._symptom = f"nothing listens on {ports.LOOPBACK}:{port}; it must use $PORT, or {{port}}"
            except (OSError, http.client.HTTPException) as error:
                self._symptom = f"GET {path} fails with {type(error).__name__}"
        return False


def _with_trainer(launch: Launch) -> str:
    return os.pathsep.join(filter(None, [PACKAGE_ROOT, launch.variables.get("PYTHONPATH")]))
