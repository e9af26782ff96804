"""Starts a service's command below a keeper, which kills all of its processes when it ends or when the rank does.

The command comes on standard input, so that its variables are on no command line.
"""

import json
import os
import signal
import sys

from trainer.core.signals import STOP_SIGNALS, die_with_parent
from trainer.rewards import keeper

CANNOT_START = 127


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # Slurm signals every process of the job step
    die_with_parent(keeper.END)
    launch = json.load(sys.stdin)
    if os.getppid() != launch["parent"]:  # the rank died before the kernel had been asked to report that
        return
    os.sched_setaffinity(0, launch["cpus"])
    keeper.fork_worker(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number in (signal.SIGPIPE, signal.SIGXFSZ, *STOP_SIGNALS):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    subject = launch["folder"]
    try:
        os.chdir(subject)
        os.execvpe(subject := launch["command"][0], launch["command"], launch["variables"])
    except OSError as error:
        print(f"cannot start: {subject}: {error.strerror}", flush=True)
        os._exit(CANNOT_START)


if __name__ == "__main__":
    main()
