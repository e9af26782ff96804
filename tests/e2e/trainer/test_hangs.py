"""Real ranks hang, and the watchdog names the one that is the cause."""

import signal
import subprocess
import sys

from tests.support.harness import environment, free_port, until
from trainer.core import files

# Real ranks with the real watchdog and gloo's real recorder, but without the engines. Each does what its argument says.
RANK = """
import os, signal, sys, time
import torch, torch.distributed as dist
from trainer.runtime import distributed
from trainer.core.attempt import Attempt
from trainer.runtime.monitor import Monitor

monitor = Monitor(attempt := Attempt.from_environment())
monitor.start()
distributed.connect(attempt, "gloo")
monitor.nodes = distributed.ControlGroup().all_gather(attempt.node)
with monitor.phase("train"):
    action = sys.argv[1 + attempt.rank]
    monitor.timeout = 2
    if action == "reduce":
        work = dist.all_reduce(torch.zeros(1), async_op=True)  # returns at once, as under NCCL
    if action == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    if action == "late":
        monitor.timeout = 20
    if action == "busy":
        monitor.heartbeat()
    time.sleep(600)
"""


def hang(folder, *actions):
    """Run one rank on a node of its own for each action, and return the failure that the watchdog records."""
    shared = {"WORLD_SIZE": str(len(actions)), "MASTER_PORT": str(free_port()), "RL_ATTEMPT_DIR": str(folder)}
    command = [sys.executable, "-c", RANK, *actions]
    ranks = [
        subprocess.Popen(command, env=environment(**shared, RANK=str(rank), RL_NODE=f"n{rank}"))
        for rank in range(len(actions))
    ]
    try:
        until(lambda: any(rank.poll() is not None for rank in ranks))
    finally:
        for rank in ranks:
            rank.send_signal(signal.SIGKILL)
            rank.wait()
    failure = files.read_note(folder / "failure")
    assert failure["cause"] == "hang"
    return failure


def test_the_rank_that_never_joined_a_collective_is_named_though_it_has_most_heartbeats(tmp_path):
    failure = hang(tmp_path, "reduce", "busy", "reduce")
    assert (failure["rank"], failure["node"]) == ("1", "n1")
    assert "rank 1 is stuck in train while others wait in gloo:all_reduce" in failure["error"]
    evidence = tmp_path / "hang"
    assert str(evidence) in failure["error"]
    for rank, finished in enumerate([False, True, False]):
        assert files.read_json(evidence / f"gloo-{rank}.json")["entries"][-1]["retired"] is finished
        assert "pg_status" in files.read_json(evidence / f"nccl-{rank}.json")
        assert "in <module>" in (evidence / f"stacks-{rank}.txt").read_text()


def test_nobody_is_named_on_a_tie_and_a_rank_whose_watchdog_is_late_is_not_taken_for_dead(tmp_path):
    failure = hang(tmp_path, "sleep", "late")
    assert (failure["rank"], failure["node"]) == ("", "")
    assert failure["error"].startswith("no rank could be singled out in train")


def test_a_rank_that_stops_answering_is_named_with_its_node(tmp_path):
    failure = hang(tmp_path, "sleep", "freeze")
    assert (failure["rank"], failure["node"]) == ("1", "n1")
    assert "rank 1 stopped answering" in failure["error"]
