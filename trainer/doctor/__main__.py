"""`python -m trainer.doctor CONFIG`: one rank of the doctor's job. It needs only the standard library to start."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from trainer.core import allocator
from trainer.core.attempt import Attempt
from trainer.doctor import folder
from trainer.records.findings import report
from trainer.runtime import failures
from trainer.runtime.monitor import Monitor


def main(config_file: Path) -> int:
    """Run the checks of the folder, the node and the engines in turn, and return the exit code."""
    allocator.unify()
    attempt = Attempt.from_environment()
    if not report(attempt, "nodes' folder", folder.check(attempt)):
        return 1
    status = subprocess.call([sys.executable, "-P", "-m", "trainer.doctor.node", config_file])
    if status < 0:
        print(f"the check ended with signal {-status} ({signal.strsignal(-status)})")
    # Wait for all ranks, so that none connects to that process's store when it means the next store on the same port.
    if status or not folder.meet(attempt, "connected"):
        return 1

    monitor = Monitor(attempt)
    monitor.start()
    try:
        from trainer.doctor import engines

        return 0 if engines.examine(config_file, monitor) else 1
    except BaseException as error:
        return failures.report(error, monitor)


if __name__ == "__main__":
    code = main(Path(sys.argv[1]))
    sys.stdout.flush()
    os._exit(code)  # as in a real run, because the engines' destructors could wait forever
