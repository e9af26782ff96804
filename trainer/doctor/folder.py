"""The ranks meet in the run directory, which needs neither torch nor the network."""

import time

from trainer.core import files
from trainer.core.attempt import Attempt
from trainer.records.findings import Finding, failed, passed

# Nodes unpack an image, or import torch from a cold file system, at very different speeds.
PATIENCE_SECONDS = 600


def meet(attempt: Attempt, point: str, fit: bool = True) -> bool:
    """Waits for all ranks, and returns whether all are fit. The first exit ends the job, so none may leave sooner."""
    assert attempt.folder
    folder = attempt.folder / f"doctor-{point}"  # the batch script keeps its own notes beside it
    folder.mkdir(exist_ok=True)
    files.write_atomic(folder / f"{attempt.rank}.{'fit' if fit else 'unfit'}", "", replace=False)
    give_up = time.monotonic() + PATIENCE_SECONDS
    while True:
        arrived = dict(path.name.split(".") for path in folder.glob("[0-9]*"))
        if not (absent := [rank for rank in range(attempt.ranks) if str(rank) not in arrived]):
            return "unfit" not in arrived.values()
        if time.monotonic() > give_up:
            raise TimeoutError(f"no file from rank {absent[0]} came to {folder} within {PATIENCE_SECONDS} s")
        time.sleep(0.2)


def check(attempt: Attempt) -> Finding:
    try:
        meet(attempt, "started")
    except OSError as error:
        return failed(str(error), "set runs_dir to a folder that all nodes share and can write, with hard links")
    return passed("every rank writes to the run directory, and sees the others' files")
