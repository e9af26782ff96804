"""A stage of the GPU kit whose cases go wrong in every way that the runner must survive."""

import os
import signal
import subprocess
import sys
import time


def raises(machine):
    raise ZeroDivisionError("planted")


def crashes(machine):
    print("last words")
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(machine):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    print(f"started child {child.pid}")
    time.sleep(600)


CASES = {
    "fails": lambda machine: {"error_size": float("nan"), "problems": ["it differs"]},
    "raises": raises,
    "crashes": crashes,
    "hangs": hangs,
    "passes": lambda machine: {"figure": 1.5, "problems": []},
}
