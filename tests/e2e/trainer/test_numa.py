"""A real process is bound to the CPUs near its GPU."""

import json
import os
import subprocess
import sys

BINDS = """
import json, os, pathlib, subprocess, sys, threading
from trainer.devices import numa

child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
thread = threading.Thread(target=threading.Event().wait, daemon=True)
thread.start()
numa.bind(["on-1", "on-0"], 0, pathlib.Path(sys.argv[1]))
print(json.dumps([sorted(os.sched_getaffinity(task)) for task in (0, thread.native_id, child.pid)]))
"""


def test_a_rank_takes_its_threads_and_reward_workers_with_it(tmp_path):
    cpus = sorted(os.sched_getaffinity(0))
    for node, cpu in enumerate([cpus[0], cpus[-1]]):
        files = {f"devices/system/node/node{node}/cpulist": cpu, f"bus/pci/devices/on-{node}/numa_node": node}
        for name, value in files.items():
            (tmp_path / name).parent.mkdir(parents=True)
            (tmp_path / name).write_text(f"{value}\n")
    env = os.environ | {"RL_DIVIDE_CPUS": "yes", "RL_CPUS": "1"}
    assert json.loads(subprocess.check_output([sys.executable, "-c", BINDS, tmp_path], env=env)) == [[cpus[-1]]] * 3
