"""Replaces srun on a machine without Slurm: `python ranks.py COUNT COMMAND ...`. It uses only the standard library.

Output is labelled with the rank, signals are passed on, and the first rank to fail ends the others.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import IO

KILL_WAIT_SECONDS = 30
MAX_LINE_BYTES = 1 << 20


def write(line: bytes) -> None:
    with contextlib.suppress(OSError):  # on a full disk the line is lost, but the ranks must not block
        os.write(1, line + b"\n")


def relay(rank: int, stream: IO[bytes]) -> None:
    """Copy a rank's output to stdout, with the rank in front of each line. Very long lines are split, as by srun."""
    while line := stream.readline(MAX_LINE_BYTES):
        write(b"%d: %s" % (rank, line.removesuffix(b"\n")))


class Ranks:
    """One process per rank, each in its own process group."""

    def __init__(self, count: int, command: list[str]) -> None:
        self.node = socket.gethostname()
        self.processes: list[subprocess.Popen[bytes]] = []
        self.relays: list[threading.Thread] = []
        self.kill_at = float("inf")
        for rank in range(count):
            position = {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank), "SLURM_NODEID": "0"}
            env = os.environ | position | {"SLURMD_NODENAME": self.node}
            process = subprocess.Popen(
                command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, process_group=0
            )
            self.processes.append(process)
            self.relays.append(threading.Thread(target=relay, args=(rank, process.stdout), daemon=True))
            self.relays[-1].start()

    def send(self, number: int, frame: object = None) -> None:
        """Send a signal to every rank. After TERM, they are killed if they do not exit in time."""
        if number == signal.SIGTERM:
            self.kill_at = min(self.kill_at, time.monotonic() + KILL_WAIT_SECONDS)
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)

    def wait(self) -> int:
        """Wait for all ranks, and return the exit status of the first that failed, or 0."""
        running, status = dict(enumerate(self.processes)), 0
        while running:
            time.sleep(0.05)
            if time.monotonic() > self.kill_at:
                self.send(signal.SIGKILL)
            for rank in [rank for rank, process in running.items() if process.poll() is not None]:
                if code := running.pop(rank).returncode:
                    self.relays[rank].join(1)
                    how = f"Exited with exit code {code}" if code > 0 else signal.strsignal(-code)
                    write(f"ranks: error: {self.node}: task {rank}: {how}".encode())
                    status = status or (code if code > 0 else 128 - code)
                    self.send(signal.SIGTERM)
        self.send(signal.SIGKILL)  # whatever the ranks left behind
        for thread in self.relays:
            thread.join(1)
        return status


if __name__ == "__main__":
    ranks = Ranks(int(sys.argv[1]), sys.argv[2:])
    for stop in (signal.SIGTERM, signal.SIGUSR2):
        signal.signal(stop, ranks.send)
    sys.exit(ranks.wait())
