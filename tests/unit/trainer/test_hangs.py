"""A hang is traced to a rank or a node only when the flight recorder, or a rank's silence, proves it."""

import signal
import subprocess
import sys

import pytest

from tests.support.harness import environment, free_port, until
from trainer.core import files
from trainer.runtime import blame, recorder

# Real ranks with the real watchdog and gloo's real recorder, but without the engines. Each does what its argument says.
RANK = """
import os, signal, sys, time
import torch, torch.distributed as dist
from trainer.runtime import hang, world
from trainer.core.attempt import Attempt
from trainer.runtime.monitor import Monitor

hang.ROLL_CALL_SECONDS = 6
monitor = Monitor(attempt := Attempt.from_environment())
monitor.start()
world.connect(attempt, "gloo")
everyone = world.World()
monitor.nodes = everyone.all_gather(attempt.node)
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
        monitor.beat()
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


def entry(group, number, state, name="all_reduce", sends=0):
    """An entry as torch's NCCL back end writes it. A state of `timed` stands for a completed kernel with its times."""
    done = state in ("completed", "timed")
    return {
        "pg_id": int(group),
        "process_group": [group, "undefined"],
        "profiling_name": f"nccl:{name}",
        "collective_seq_id": number,
        "p2p_seq_id": sends,
        "is_p2p": bool(sends),
        "state": "completed" if done else state,
        "retired": done,
        "time_discovered_started_ns": int(state in ("started", "timed")),
        "time_discovered_completed_ns": int(done),
    }


def batch(number, state):
    """What `batch_isend_irecv` leaves: its parts stay scheduled for ever, and only the batch has a state."""
    return [entry("3", 0, "scheduled", "send 0->1", number), entry("3", 0, state, "coalesced", number)]


DONE, QUEUED = entry("0", 1, "completed"), entry("0", 2, "scheduled")
TIMED, STARTED = entry("0", 1, "timed"), entry("0", 2, "started")
PAIR_QUEUED = entry("1", 7, "scheduled", "_reduce_scatter_base")
# Ranks 0 and 1 are on node a, and ranks 2 and 3 on node b. None is a rank that does not answer.
CASES = {
    "one rank has not joined": ([[DONE, QUEUED], [DONE, QUEUED], [DONE], [DONE, QUEUED]], 2, "b"),
    "all have joined": ([[DONE, QUEUED]] * 4, None, ""),
    "all have finished": ([[DONE]] * 4, None, ""),
    "the recorder is off": ([[]] * 4, None, ""),
    "a waiting rank holds up the rest": ([[DONE, QUEUED], [DONE, QUEUED], [DONE, PAIR_QUEUED], [DONE]], 3, "b"),
    "a pair's collective is stuck": ([[DONE, QUEUED], [DONE], [DONE, PAIR_QUEUED], [DONE, PAIR_QUEUED]], None, ""),
    "two of one node have not joined": ([[DONE, QUEUED], [DONE, QUEUED], [DONE], [DONE]], None, "b"),
    "two of different nodes have not joined": ([[DONE, QUEUED], [DONE], [DONE], [DONE, QUEUED]], None, ""),
    "the last stage waits for the first": (
        [[DONE, *batch(1, "completed")], [PAIR_QUEUED], batch(2, "scheduled"), batch(2, "scheduled")],
        0,
        "a",
    ),
    "one GPU has not reached its kernel": ([[TIMED, STARTED]] * 3 + [[TIMED, QUEUED]], 3, "b"),
    "a node is silent": ([[DONE, QUEUED], [DONE, QUEUED], None, None], None, "b"),
    "ranks of two nodes are silent": ([[DONE, QUEUED], None, None, [DONE, QUEUED]], None, ""),
}


@pytest.mark.parametrize(("records", "rank", "node"), CASES.values(), ids=CASES)
def test_nccls_records_name_a_rank_or_a_node_only_where_they_prove_it(records, rank, node):
    nodes, answers = "aabb", {}
    for own, entries in enumerate(records):
        if entries is not None:
            groups = {"0": [0, 1, 2, 3], "1": [own & 2, own | 1], "3": [own & 1, own | 2]}
            dump = {"entries": [each | {"time_created_ns": time} for time, each in enumerate(entries)]}
            operation = recorder.waiting_in([dump], groups)
            answers[own] = blame.Answer(nodes[own], "train", operation)
    verdict = blame.judge(answers, 4, nodes)
    assert (verdict.rank, verdict.node) == (rank, node)
    assert (blame.NOBODY in verdict.text) == (not node)


def test_a_rank_that_could_not_read_its_recorder_is_not_blamed_for_having_no_record():
    operation = recorder.Operation("nccl:all_reduce", "0", (0, 1), 2, False)
    verdict = blame.judge({0: blame.Answer("a", "train", operation), 1: blame.Answer("b", "train", recorded=False)}, 2)
    assert (verdict.rank, verdict.node) == (None, "")
    assert "the flight recorder of rank 1 could not be read" in verdict.text
