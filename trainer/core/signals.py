"""Process signals, and the file through which the batch script asks the ranks to stop."""

import contextlib
import ctypes
import os
import signal
import threading
import time
from pathlib import Path

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR2)
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
STOP_FILE_POLL_SECONDS = 0.25


def watch_stop_file(attempt_folder: Path) -> None:
    """Send USR2 to this process alone when the batch script creates `stop` in the attempt's folder.

    The file `watches-stop` tells the script not to signal the whole step, which would also hit a reward's child
    processes and the helpers of a container runtime. Call this only after a handler for USR2 is installed.
    """

    def watch() -> None:
        # os.path.exists returns False, instead of raising, on a stale mount.
        while not os.path.exists(attempt_folder / "stop"):  # noqa: PTH110
            time.sleep(STOP_FILE_POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGUSR2)

    threading.Thread(target=watch, daemon=True, name="stop-file").start()
    with contextlib.suppress(OSError):  # the script then sends the signal itself
        (attempt_folder / "watches-stop").touch()


def die_with_parent(number: int = signal.SIGKILL) -> None:
    """Have the kernel send this process a signal when the thread that started it ends."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(number))


def adopt_orphans() -> None:
    """Make this process the parent of any descendant whose own parent ends."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
