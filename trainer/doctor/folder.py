"""A barrier through files in the run directory, which needs neither torch nor the network, and a check of it."""

import time

from trainer.core import files
from trainer.core.attempt import Attempt
from trainer.records.findings import Finding, failed, passed

# Nodes unpack an image, or import torch from a cold file system, at very different speeds.
TIMEOUT_SECONDS = 600


def meet(attempt: Attempt, point: str, fit: bool = True, timeout: float = TIMEOUT_SECONDS) -> bool:
    """Wait until all ranks reach `point`, and return whether all are `fit` to go on.

    The first rank to exit ends the job, so a rank that has failed must wait here too.
    """
    assert attempt.folder
    folder = attempt.folder / f"doctor-{point}"  # the batch script keeps its own notes beside it
    folder.mkdir(exist_ok=True)
    files.write_atomic(folder / f"{attempt.rank}.{'fit' if fit else 'unfit'}", "", replace=False)
    give_up = time.monotonic() + timeout
    while True:
        arrived = dict(path.name.split(".") for path in folder.glob("[0-9]*"))
        if not (absent := [rank for rank in range(attempt.ranks) if str(rank) not in arrived]):
            return "unfit" not in arrived.values()
        if time.monotonic() > give_up:
            raise TimeoutError(f"no file from rank {absent[0]} appeared in {folder} within {timeout} s")
        time.sleep(0.2)


def check(attempt: Attempt, timeout: float = TIMEOUT_SECONDS) -> Finding:
    """Check that every rank can write to the run directory, and sees the other ranks' files within `timeout`."""
    try:
        meet(attempt, "started", timeout=timeout)
    except OSError as error:
        return failed(str(error), "set runs_dir to a folder that all nodes share and can write, with hard links")
    return passed("every rank writes to the run directory, and sees the others' files")
