"""The worker processes that run a reward."""

from tests.support import tiny
from trainer.rewards import Score
from trainer.rewards.pool import RewardPool

UNRULY = """
import os, random

async def later():
    return 0.25

def compute_score(solution_str):
    while solution_str == "spin":
        pass
    return eval(solution_str)
"""


def test_faults_are_told_apart_from_scores_and_a_stuck_worker_is_replaced(tmp_path):
    pool = RewardPool(tiny.make_reward(tmp_path / "reward.py", UNRULY), None, 1, timeout=2)
    pool.wait_until_ready()

    def call(text, seed=0):
        return pool.submit({"solution_str": text}, seed).result(60)

    try:
        assert call("spin") == "no result within scoring.timeout_seconds=2"
        assert call("1 / 0").startswith("ZeroDivisionError")
        assert call("os._exit(0)") == "the reward's process exited with status 0"
        for text in ("float('nan')", "'1'", "{'points': 1}"):
            assert "not a finite number" in call(text)
        assert [call(text) for text in ("True", "{'score': 0.5, 'why': ''}", "later()")] == [
            Score(1.0),
            Score(0.5, {"why": ""}),
            Score(0.25),
        ]
        assert call("random.random()", 1) == call("random.random()", 1) != call("random.random()", 2)
    finally:
        pool.close()
