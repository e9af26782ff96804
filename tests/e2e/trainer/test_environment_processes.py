"""The processes of episodes: how they are kept apart, limited in time, signalled and killed."""

import contextlib
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support.environments import WAIT_SECONDS, begin, fault_of, row, running, use, write
from trainer.core.signals import STOP_SIGNALS
from trainer.environments.protocol import ToolCall
from trainer.rewards.faults import Cause

CODE = """
    import asyncio, os, pathlib, random, socket, subprocess, time
    DRAWN, SEEN = random.random(), []

    class Shell:
        def reset(self, start="0"):
            self.kept = [eval(start)]
        def run(self, code: str):
            return eval(code)
        async def wait(self, seconds: float):
            await asyncio.sleep(seconds)
            self.kept.append("woke")
        def get_reward(self):
            return len(self.kept)
        def close(self):
            pathlib.Path(f"closed-{self.kept[0]}").touch()

    class Once(Shell):
        replay = False

    def meet(count):
        pathlib.Path(f"here-{os.getpid()}").touch()
        while len(os.listdir()) < count:
            time.sleep(1)
        return "met"
"""
SHELL = {"environment": "code/shell.py:Shell"}
DETACH = "subprocess.check_output('setsid sleep 600 >/dev/null 2>&1 & echo $!', shell=True)"
BLOCK = "subprocess.run('touch started; exec sleep 600', shell=True).returncode"
UNINTERRUPTIBLE = "sum(range(10**15))"
LATE = "Error: `{}` did not finish within 2 seconds."


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(Path("code/shell.py"), CODE)


def start(episode, code):
    return episode.step("", [ToolCall("run", {"code": code})])


def run(episode, code):
    return use(episode, "run", code=code)


def wait_until(condition):
    deadline = time.monotonic() + WAIT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_256_episodes_block_at_the_same_time_with_few_files_and_threads():
    limits, threads = resource.getrlimit(resource.RLIMIT_NOFILE), psutil.Process().num_threads()
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        with running(**SHELL) as pool:
            episodes = [pool.open(row(), seed) for seed in range(256)]
            for future in [episode.reset() for episode in episodes]:
                future.result(WAIT_SECONDS)
            futures = [start(episode, "meet(257)") for episode in episodes]
            assert {future.result(WAIT_SECONDS).observation[0]["content"] for future in futures} == {"met"}
            assert psutil.Process().num_threads() <= threads + 2
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_an_episode_depends_only_on_its_seed():
    draw = "SEEN.append(1), SEEN, DRAWN, hash('a'), random.random(), __import__('numpy').random.rand()"
    with running(**SHELL) as pool:
        first, again, other = (run(begin(pool, seed), draw).split(", ") for seed in (2**40, 2**40, 1))
    with running(**SHELL) as pool:
        assert run(begin(pool, 2**40), draw).split(", ") == first == again
    assert first[:4] == other[:4] and first[1] == "[1]" and first[4] != other[4] and first[5] != other[5]


def test_a_late_tool_is_interrupted_and_the_instance_survives():
    with running(environment="code/shell.py:Once", scoring={"timeout_seconds": 2}) as pool:
        episode = begin(pool)
        pid = run(episode, "os.getpid()")
        assert use(episode, "wait", seconds=2.5) == LATE.format("wait")
        assert run(episode, "exec('while True: pass')") == LATE.format("run")
        assert run(episode, "exec('try: time.sleep(9)\\nexcept: pass')") == LATE.format("run")
        use(episode, "wait", seconds=0.1)
        assert run(episode, "self.kept, os.getpid()") == f'[[0, "woke"], {pid}]'
        assert "replay = False" in fault_of(start(episode, UNINTERRUPTIBLE))
        assert "`reset` gave no result within" in fault_of(pool.open(row(start="time.sleep(9)"), 0).reset())


def test_a_tool_that_cannot_be_interrupted_is_killed_and_the_instance_is_rebuilt():
    with running(**SHELL, scoring={"timeout_seconds": 2}) as pool:
        episode, changing = begin(pool), begin(pool)
        kept = run(episode, "self.kept.append(random.random()) or self.kept")
        run(changing, "os.getpid()")
        for future in [start(each, UNINTERRUPTIBLE) for each in (episode, changing)]:
            assert future.result(WAIT_SECONDS).observation[0]["content"] == LATE.format("run")
        assert run(episode, "self.kept") == kept
        assert "another result" in fault_of(changing.finish())


def test_an_episode_ends_alone_with_all_that_it_has_started():
    with running(**SHELL) as pool:
        idle, busy, dying, other = episodes = [begin(pool, start=str(number)) for number in range(4)]
        children = [psutil.Process(int(run(episode, DETACH))) for episode in episodes]
        pending = start(busy, BLOCK)
        wait_until(Path("started").exists)
        idle.close()
        busy.close()
        assert "closed" in fault_of(pending) and "closed" in fault_of(idle.finish())
        assert "was killed by SIGKILL" in fault_of(start(dying, "os.kill(os.getpid(), 9)"))
        wait_until(lambda: not any(map(alive, children[:3])))
        assert alive(children[3]) and run(other, "1 + 1") == "2"
    assert not alive(children[3]) and "closed" in fault_of(other.finish())
    assert sorted(file.name for file in Path().glob("closed-*")) == ["closed-0", "closed-1", "closed-3"]


def test_a_dead_template_process_is_restarted():
    with running(**SHELL) as pool:
        episode = begin(pool)
        psutil.Process(int(run(episode, "os.getpid()"))).parent().parent().kill()
        assert run(begin(pool), "1 + 1") == "2"
        assert "the process of the tool `run`" in fault_of(start(episode, "time.sleep(600)"))


def test_a_tool_can_declare_a_fault_of_the_environment():
    code = "exec(\"raise type('Broken', (ValueError,), dict(environment_fault={}))('no disk')\")"
    with running(**SHELL) as pool:
        fault = fault_of(start(begin(pool), code.format(True)))
        assert "raised Broken: no disk" in fault and fault.cause is Cause.UNKNOWN
        assert "raised Broken" in run(begin(pool), code.format(False))


def test_a_service_that_is_away_is_never_shown_to_the_model():
    with running(**SHELL) as pool, socket.socket() as service:
        service.bind(("127.0.0.1", 0))
        connect = f"socket.create_connection({service.getsockname()})"
        assert fault_of(start(begin(pool), connect)).cause is Cause.OUTAGE
        service.listen()
        assert fault_of(start(begin(pool), f"{connect}, os.close(-1)")).cause is Cause.SERVICE
        assert "raised ZeroDivisionError" in run(begin(pool), f"{connect}, 1/0")
        assert "raised OSError" in run(begin(pool), "exec('raise OSError(\"connection refused\")')")


@pytest.mark.parametrize("number", STOP_SIGNALS)
def test_a_stop_signal_spoils_only_the_results_that_it_may_have_changed(number):
    with running(**SHELL) as pool:
        idle, busy = begin(pool), begin(pool)
        keeper = psutil.Process(int(run(idle, "os.getpid()"))).parents()[2]
        pending = start(busy, BLOCK)
        wait_until(Path("started").exists)
        for process in [keeper, *keeper.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        assert "interrupted by SIGTERM or SIGUSR2" in fault_of(pending)
        assert run(idle, "1 + 1") == run(begin(pool), "1 + 1") == "2" and alive(keeper)


def test_nothing_outlives_a_rank_that_is_killed():
    code = f"""
from tests.support.environments import *
with running(**{SHELL}) as pool:
    episode = begin(pool)
    use(episode, "run", code={DETACH!r})
    use(episode, "run", code={BLOCK!r})
"""
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    with subprocess.Popen([sys.executable, "-c", code], env=variables) as rank:
        try:
            wait_until(Path("started").exists)
            descendants = psutil.Process(rank.pid).children(recursive=True)
        finally:
            rank.send_signal(signal.SIGKILL)
    assert len(descendants) >= 6
    wait_until(lambda: not any(map(alive, descendants)))
