"""A rank that does what it is told in each attempt: `worker.py ACTION ...`. The last action repeats."""

import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

attempt, rank = int(os.environ["RL_ATTEMPT"]), int(os.environ["RANK"])
action = sys.argv[min(attempt, len(sys.argv) - 1)]
checkpoint = Path(os.environ["RL_RUN_DIR"]) / "checkpoints" / str(attempt)
signals = []
for number in (signal.SIGTERM, signal.SIGUSR2):
    signal.signal(number, lambda number, _: signals.append(number))
if action == "watch":
    child = subprocess.Popen(["sleep", "100"])
    trainer_signals = runpy.run_path(Path(__file__).parents[2] / "trainer/core/signals.py")
    trainer_signals["watch_stop_file"](Path(os.environ["RL_ATTEMPT_DIR"]))
print(f"ready on {os.environ['RL_NODE']}")

if action == "done":
    sys.exit()
if action == "hang":
    (Path(os.environ["RL_ATTEMPT_DIR"]) / "failure").write_text("cause=hang\nerror=stuck\n")
    sys.exit(1)
if action.endswith("crash") and rank == int(os.environ["WORLD_SIZE"]) - 1:
    if action == "save-crash":
        checkpoint.touch()
    if action == "resave-crash":
        checkpoint.with_name("last").touch()
    raise RuntimeError("the last rank broke")
if action == "hate-n1":
    sys.exit(os.environ["RL_NODE"] == "n1")
if action == "memory":
    raise MemoryError
while not signals or action == "deaf":
    time.sleep(0.05)
print(f"got {signal.Signals(signals[0]).name}")
if action == "watch":
    time.sleep(0.5)
    print("the child is alive" if child.poll() is None else "the child has ended")
    child.kill()
if action == "save":
    checkpoint.touch()
sys.exit(75)
