"""Async rewards run many calls at once, and no call costs another its result."""

import contextlib
import random
import signal
import time

import psutil
import pytest

from tests.support import tiny
from tests.support.harness import until
from trainer.rewards import Score
from trainer.rewards.calls import Limits
from trainer.rewards.faults import Cause
from trainer.rewards.pool import RewardPool

SOURCE = '''
import asyncio, functools, os, pathlib, random, re, subprocess, sys, threading, time

HERE, flying, peak = pathlib.Path(__file__).parent, 0, 0
barrier, thread_barrier = functools.cache(asyncio.Barrier), functools.cache(threading.Barrier)


async def meet(count):
    """Return the most calls that have been in flight, once `count` of them are."""
    global flying, peak
    flying += 1
    peak = max(peak, flying)
    await barrier(count).wait()
    await asyncio.sleep(0.05)
    flying -= 1
    return peak


async def meet_in_thread(count):
    await asyncio.to_thread(thread_barrier(count).wait)
    return 1


async def draw():
    await asyncio.sleep(random.SystemRandom().random() / 50)
    return random.random()


async def draws():
    return random.random() + await draw() + await asyncio.create_task(draw())


async def bystander(name):
    """Stay in flight until the culprit has begun, and a little longer."""
    while not (HERE / name).exists():
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.2)
    return 1


async def culprit(name, action):
    (HERE / name).touch()
    result = action()
    return await result if asyncio.iscoroutine(result) else result


async def exits_in_task():
    async def leave():
        sys.exit(3)

    time.sleep(0.2)  # so that the next request is waiting to be read when the task exits
    await asyncio.gather(leave())


async def leaves_child():
    (HERE / "child").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
    await asyncio.sleep(600)


async def block(seconds):
    await asyncio.sleep(0.3)
    time.sleep(seconds)
    await asyncio.sleep(0.1)
    return 1


async def compute_score(program):
    result = eval(program)
    return await result if asyncio.iscoroutine(result) else result


def plain(program):
    return eval(program)


async def group(solution_strs, messages):
    return eval(messages)
'''


@contextlib.contextmanager
def serving(tmp_path, function="compute_score", workers=1, timeout=120, limits=None):
    file = tiny.make_reward(tmp_path / "judge.py", SOURCE).rpartition(".py")[0]
    pool = RewardPool(f"{file}.py:{function}", None, workers, timeout, limits=limits)
    try:
        pool.wait_until_ready()
        yield pool
    finally:
        pool.close(wait=True)


def outcomes(pool, programs):
    futures = [pool.submit({"program": program}, seed) for seed, program in enumerate(programs)]
    return [future.result(120) for future in futures]


def test_one_worker_has_as_many_calls_in_flight_as_the_limit_allows_and_each_has_its_own_random_numbers(tmp_path):
    with serving(tmp_path) as pool:
        assert outcomes(pool, ["meet(64)"] * 128) == [Score(64.0)] * 128
        assert outcomes(pool, ["meet_in_thread(64)"] * 64) == [Score(1.0)] * 64
        drawn = outcomes(pool, ["draws()"] * 20)
    generators = map(random.Random, range(20))
    assert drawn == [Score(each.random() + each.random() + each.random()) for each in generators]


def test_the_limits_hold_for_all_workers_and_rewards_together(tmp_path):
    limits = Limits(concurrency=3)
    stay = "(HERE / str(random.random())).touch() or bystander('go')"
    with serving(tmp_path, workers=2, limits=limits) as first, serving(tmp_path, limits=limits) as second:
        futures = [pool.submit({"program": stay}, seed) for seed, pool in enumerate([first, second] * 4)]
        until(lambda: len(list(tmp_path.glob("0.*"))) == 3)
        with serving(tmp_path, "plain", limits=limits) as third:  # which needs no slot
            assert outcomes(third, ["len(list(HERE.glob('0.*')))"]) == [Score(3.0)]
        (tmp_path / "go").touch()
        assert [future.result(120) for future in futures] == [Score(1.0)] * 8


@pytest.mark.parametrize("function", ["compute_score", "plain"])
def test_calls_never_start_faster_than_the_rate_limit(tmp_path, function):
    with serving(tmp_path, function, limits=Limits(calls_per_minute=1200)) as pool:
        began = time.monotonic()
        starts = sorted(score.reward for score in outcomes(pool, ["time.monotonic()"] * 8))
    assert all(start >= began + 0.05 * number for number, start in enumerate(starts))


FAULTS = {
    "1 / 0": "ZeroDivisionError",
    "sys.exit(3)": "called sys.exit(3)",
    "exits_in_task()": "called sys.exit(3)",
    "os._exit(4)": "the reward's process exited with status 4",
    "asyncio.to_thread(lambda: time.sleep(0.05) or os._exit(5))": "the reward's process exited with status 5",
}
TIMEOUTS = {
    "leaves_child()": Cause.UNKNOWN,
    "time.sleep(600)": Cause.UNKNOWN,
    "re.match('(a+)+b', 'a' * 99)": Cause.COMPUTING,  # which holds Python's lock
}


def beside_others(pool, number, action):
    programs = [f"bystander('{number}')"] * 3 + [f"culprit('{number}', lambda: {action})", f"bystander('{number}')"]
    *others, fault, last = outcomes(pool, programs)
    assert [*others, last] == [Score(1.0)] * 4, action
    return fault


def test_a_call_that_raises_or_kills_its_worker_fails_alone(tmp_path):
    with serving(tmp_path) as pool:
        for number, (action, message) in enumerate(FAULTS.items()):
            assert message in beside_others(pool, number, action)


def test_a_call_that_waits_or_blocks_too_long_fails_alone_and_leaves_no_process(tmp_path):
    with serving(tmp_path, timeout=2) as pool:
        for number, (action, cause) in enumerate(TIMEOUTS.items()):
            fault = beside_others(pool, number, action)
            assert fault.startswith("no result within scoring.timeout_seconds=2") and fault.cause is cause
        until(lambda: not psutil.pid_exists(int((tmp_path / "child").read_text())))
        # Together they block the loop for longer than the time limit, which each is well within.
        assert outcomes(pool, ["block(0.4)"] * 6) == [Score(1.0)] * 6


def test_calls_that_a_stop_signal_may_have_disturbed_are_repeated(tmp_path):
    with serving(tmp_path) as pool:
        (worker,) = outcomes(pool, ["os.getpid()"])
        future = pool.submit({"program": "(HERE / str(os.getpid())).touch() or bystander('go')"}, 0)
        until((tmp_path / str(int(worker.reward))).exists)
        psutil.Process(int(worker.reward)).send_signal(signal.SIGTERM)
        (tmp_path / "go").touch()
        assert future.result(120) == Score(1.0) and len(list(tmp_path.glob("[0-9]*"))) == 2


def test_a_group_reward_gets_what_it_names_and_must_score_every_response(tmp_path):
    arguments = {
        "solution_strs": ["a", "bb"],
        "data_sources": ["", ""],
        "ground_truths": [1, 1],
        "extra_infos": [{}] * 2,
    }
    with serving(tmp_path, "group") as pool:
        assert pool.signature.takes_group and pool.signature.is_async
        programs = ["[len(text) for text in solution_strs]", "({'score': 1, 'why': 'so'}, 0)", "[1]", "1", "[1, None]"]
        lengths, detailed, short, single, missing = (pool.submit(arguments, 0, each).result(120) for each in programs)
    assert (lengths, detailed) == ([Score(1.0), Score(2.0)], [Score(1.0, {"why": "so"}), Score(0.0)])
    assert all("not a list with a score for each of the 2 responses" in fault for fault in (short, single))
    assert "returned None, not a finite number" in missing
