"""Rewards that start processes of their own, as those that run the model's code do."""

import signal

import psutil
import pytest

from tests.support import tiny
from tests.support.cluster import until
from trainer.rewards.pool import RewardPool

SOURCE = """
import multiprocessing, pathlib, subprocess, time

def forked(mark):
    child = multiprocessing.Process(target=time.sleep, args=(100,))
    child.start()
    child.join(0.5)
    child.terminate()
    child.join()
    return child.exitcode

def started(mark):
    child = subprocess.Popen(["sleep", "100"])
    child.terminate()
    return child.wait()

def slow_once(mark):
    child = subprocess.Popen(["sleep", "0" if mark.exists() else "100"])
    mark.write_text(str(child.pid))
    return child.wait() == 0

def compute_score(name, mark):
    return globals()[name](mark)
"""


@pytest.fixture
def call(tmp_path):
    pool = RewardPool(tiny.make_reward(tmp_path / "reward.py", SOURCE), None, 1, timeout=5)
    pool.wait_until_ready()
    yield lambda name: pool.submit({"name": name, "mark": tmp_path / "mark"}, 0)
    pool.close()


def child_of(folder):
    return psutil.Process(int(until(lambda: (folder / "mark").exists() and (folder / "mark").read_text())))


@pytest.mark.parametrize("name", ["forked", "started"])
def test_a_reward_can_terminate_its_child(call, name):
    assert call(name).result(60).reward == -signal.SIGTERM


def test_a_call_whose_child_slurm_has_killed_is_made_again(call, tmp_path):
    outcome = call("slow_once")
    child = child_of(tmp_path)
    for process in (child.parent(), child):
        process.terminate()
    assert outcome.result(60).reward == 1.0


def test_a_stuck_worker_takes_its_children_with_it(call, tmp_path):
    outcome = call("slow_once")
    child = child_of(tmp_path)
    assert "no result within" in outcome.result(60)
    until(lambda: not child.is_running() or child.status() == "zombie", 20)
