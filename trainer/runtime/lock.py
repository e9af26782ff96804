"""Keeps a second trainer out of a run directory."""

import fcntl
import os
import time
from pathlib import Path

from trainer.core.errors import FatalError

WAIT_SECONDS = 15


class BusyError(FatalError):
    """Another trainer holds the run's lock."""

    cause = "crash"  # the other writer may be a dying attempt, so trying again can help


def hold(run_dir: Path) -> None:
    """Take the run's lock for the life of this process."""
    descriptor = os.open(run_dir / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    give_up = time.monotonic() + WAIT_SECONDS
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if time.monotonic() > give_up:
                raise BusyError(
                    f"{run_dir}: another trainer is writing this run; stop it, or use another name"
                ) from None
            time.sleep(0.5)
        except OSError:
            return  # the file system has no locks; the batch script's own check still applies
