"""The time limits of rewards and environments leave out the time for which the job is suspended."""

import os
import subprocess
import sys
import time

import psutil

from tests.support.environments import write
from tests.support.harness import ROOT, until

CODE = """
    import asyncio, pathlib, time

    HERE = pathlib.Path(__file__).parent

    def plain(name: str):
        (HERE / f"began-{name}").touch()
        while not (HERE / "go").exists():
            time.sleep(0.05)
        return 1

    async def waits(name):
        return await asyncio.to_thread(plain, name)

    async def blocks(name):
        result = plain(name)
        await asyncio.sleep(0.3)  # so that the event loop looks at the call's age
        return result
"""
RANK = """
    from tests.support.environments import begin, running, use
    from trainer.environments import processes
    from trainer.rewards.pool import RewardPool

    processes.GRACE_SECONDS = 0.5
    rewards = {name: RewardPool(f"{CODE}:{name}", None, 1, 4) for name in ("plain", "waits", "blocks")}
    with running(tools=[f"{CODE}:plain"], scoring={"timeout_seconds": 4}) as environments:
        episode = begin(environments)
        for pool in rewards.values():
            pool.wait_until_ready()
        scores = [pool.submit({"name": name}, 0) for name, pool in rewards.items()]
        print(use(episode, "plain", name="tool"), *(getattr(each.result(), "reward", each.result()) for each in scores))
"""


def test_calls_in_flight_outlast_a_suspension_that_is_longer_than_their_limit(tmp_path):
    code = write(tmp_path / "code/calls.py", CODE)
    command = [sys.executable, write(tmp_path / "rank.py", f"    CODE = {str(code)!r}{RANK}")]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, stdout=subprocess.PIPE) as rank:
        try:
            until(lambda: len(list(code.parent.glob("began-*"))) == 4, 120)
            job = [psutil.Process(rank.pid), *psutil.Process(rank.pid).children(recursive=True)]
            for process in job:
                process.suspend()
            time.sleep(5)
            for process in job:
                process.resume()
            time.sleep(0.5)
            (code.parent / "go").touch()
            assert rank.communicate(timeout=120)[0] == b"1 1.0 1.0 1.0\n"
        finally:
            rank.kill()
