"""What a reward's worker says about its faults, and what it leaves behind."""

import contextlib
import http.server
import signal
import socket
import subprocess
import sys
import threading

import psutil
import pytest

from tests.support import tiny
from tests.support.harness import environment, until
from trainer.core.errors import UserError
from trainer.rewards import Score
from trainer.rewards.faults import Cause
from trainer.rewards.pool import RewardPool
from trainer.rewards.processes import MAX_OUTPUT_BYTES

SOURCE = """
import asyncio, ctypes, json, multiprocessing, os, pickle, subprocess, sys, time, urllib.request

def throw(error):
    raise error

def spin():
    while True:
        pass

async def cancelled():
    asyncio.current_task().cancel()
    await asyncio.sleep(1)

def forked(program):
    if not (child := os.fork()):
        return eval(program)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

def double(number):
    return 2 * number

def pooled(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.apply(double, [21])

def unpickled_elsewhere():
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)(21))"
    return int(subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(double)))

def daemon(mark):
    return os.system(f"setsid sh -c 'echo $$ > {mark}; exec sleep 100' & until [ -s {mark} ]; do sleep 0.01; done")

def compute_score(program):
    return eval(program)
"""


@contextlib.contextmanager
def serving(spec, timeout=60, snapshot=None):
    pool = RewardPool(spec, snapshot, 1, timeout)
    try:
        pool.wait_until_ready()
        yield lambda program: pool.submit({"program": program}, 0).result(120)
    finally:
        pool.close(wait=True)


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    """Its name is no module's, and beside it is a module with the name of ours."""
    (folder := tmp_path_factory.mktemp("reward")).joinpath("trainer.py").write_text("raise ImportError")
    return tiny.make_reward(folder / "my-reward.py", SOURCE)


@pytest.fixture(scope="module")
def call(spec):
    with serving(spec) as call:
        yield call


def has_ended(mark):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(int(mark.read_text())).status() == "zombie"
    return True


def test_a_forked_child_that_raises_exits_or_returns_never_answers_a_request(call):
    assert call("forked('1 / 0')").startswith("a forked child raised ZeroDivisionError")
    assert [call("forked('sys.exit(3)')"), call("forked('7')")] == [Score(3), Score(0)]
    assert call("2") == Score(2)


@pytest.mark.parametrize(
    "program", ["pooled('fork')", "pooled('spawn')", "pooled('forkserver')", "unpickled_elsewhere()"]
)
def test_any_child_can_run_the_rewards_functions(call, program):
    assert call(program) == Score(42)


@pytest.mark.parametrize(
    ("program", "says"),
    [
        ("throw(KeyError('x'))", "KeyError: 'x', at my-reward.py:5"),
        ("sys.exit(3)", "SystemExit: the reward called sys.exit(3)"),
        ("cancelled()", "CancelledError, at my-reward.py:13"),
        ("ctypes.string_at(0)", "the reward's process was killed by SIGSEGV"),
        ("os.kill(os.getpid(), 9)", "the reward's process was killed by SIGKILL"),
        ("os._exit(139)", "the reward's process exited with status 139"),
    ],
)
def test_a_fault_is_named(call, program, says):
    assert call(program).startswith(says)


class Statuses(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(int(self.path.split("/")[1]))


def test_the_errors_of_http_clients_are_understood(call):
    clients = [
        "urllib.request.urlopen({!r})",
        "__import__('requests').get({!r}).raise_for_status()",
        "__import__('httpx').get({!r}).raise_for_status()",
        "__import__('openai').OpenAI(base_url={!r}, api_key='none', max_retries=0).models.list()",
    ]
    with http.server.HTTPServer(("127.0.0.1", 0), Statuses) as server, socket.socket() as closed:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        closed.bind(("127.0.0.1", 0))
        causes = {503: Cause.OUTAGE, 429: Cause.OUTAGE, 500: Cause.SERVICE, 401: Cause.UNKNOWN}
        urls = {f"http://127.0.0.1:{server.server_port}/{status}": cause for status, cause in causes.items()}
        unparsed = call(f"json.loads(__import__('requests').get({next(iter(urls))!r}).text)")
        urls[f"http://127.0.0.1:{closed.getsockname()[1]}"] = Cause.OUTAGE
        found = [[call(client.format(url)).cause for url in urls] for client in clients]
        server.shutdown()
    assert found == [list(urls.values())] * len(clients) and unparsed.cause is Cause.SERVICE


def test_a_status_in_a_message_counts_unless_it_comes_from_the_response(call):
    assert call("throw(RuntimeError(500 + 3))").cause is Cause.OUTAGE
    for program in ("throw(RuntimeError('503'))", "throw(KeyError(500 + 3))", "throw(OSError(f'got {500 + 3} rows'))"):
        assert call(program).cause is Cause.UNKNOWN


def test_a_call_that_waits_for_a_service_is_told_from_one_that_sleeps_or_computes(spec):
    with serving(spec, timeout=1) as call, socket.create_server(("127.0.0.1", 0)) as mute:
        assert call(f"urllib.request.urlopen('http://127.0.0.1:{mute.getsockname()[1]}')").cause is Cause.SERVICE
        assert call("time.sleep(9)").cause is Cause.UNKNOWN
        assert call("[time.sleep(0.001) for _ in range(10**5)]").cause is Cause.UNKNOWN
        assert call("spin()").cause is Cause.COMPUTING


@pytest.mark.parametrize("ending", ["time.sleep(100)", "os.abort()", "0"])
def test_a_detached_child_ends_with_its_worker(spec, tmp_path, ending):
    with serving(spec, timeout=2) as call:
        assert call(f"daemon({str(tmp_path / 'pid')!r})") == Score(0) and not has_ended(tmp_path / "pid")
        call(ending)
        assert has_ended(tmp_path / "pid") == (ending != "0")
    assert has_ended(tmp_path / "pid")


def test_a_detached_child_ends_when_the_rank_is_killed(spec, tmp_path):
    program = (
        "import os, sys; from trainer.rewards.pool import RewardPool\n"
        "RewardPool(sys.argv[1], None, 1, 60).submit({'program': sys.argv[2]}, 0).result(); os.kill(os.getpid(), 9)"
    )
    rank = subprocess.run(
        [sys.executable, "-c", program, spec, f"daemon({str(tmp_path / 'pid')!r})"], env=environment()
    )
    assert rank.returncode == -signal.SIGKILL
    until(lambda: has_ended(tmp_path / "pid"), 30)


def test_the_output_of_all_workers_together_is_limited(spec, capfd):
    with serving(spec) as call:
        assert call("print('first', file=sys.stderr) or 1") == Score(1)
        assert "status 0" in call(f"print('x' * {MAX_OUTPUT_BYTES // 3}) or os._exit(0)")
        assert call(f"os.system('head -c {9 * MAX_OUTPUT_BYTES} /dev/zero')") == Score(0)
    printed = capfd.readouterr().out
    assert printed.startswith("first\n") and printed.endswith("1 MiB, and the rest of its output is left out\n")
    assert MAX_OUTPUT_BYTES / 2 < len(printed) < MAX_OUTPUT_BYTES + 100


@pytest.mark.parametrize(
    ("source", "says"),
    [
        ("import ctypes; ctypes.string_at(0)", "was killed by SIGSEGV .* while importing it"),
        ("import sys; sys.exit(4)", r"does not import \(SystemExit: the reward called sys.exit\(4\), at reward.py:1"),
        pytest.param("import time; time.sleep(999)", "did not import within 30 s", marks=pytest.mark.full),
    ],
)
def test_an_import_that_fails_is_named(tmp_path, source, says):
    with pytest.raises(UserError, match=says), serving(tiny.make_reward(tmp_path / "reward.py", source), timeout=3):
        pass


def test_an_import_that_meets_an_outage_is_tried_again(tmp_path):
    (away := tmp_path / "away").touch()
    source = f"{SOURCE}\nif os.path.exists({str(away)!r}): raise ConnectionError"
    with serving(tiny.make_reward(tmp_path / "reward.py", source)) as call:
        assert call("1").cause is Cause.OUTAGE
        away.unlink()
        assert call("1") == Score(1)


def test_a_complete_snapshot_hides_the_original_folder(tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    (snapshot / ".complete").touch()
    tiny.make_reward(snapshot / "reward.py", SOURCE)
    with serving(tiny.make_reward(tmp_path / "reward.py", "since broken"), snapshot=snapshot) as call:
        seen = call(f"dict(score=pooled('spawn'), file=__file__, original={str(tmp_path)!r} in sys.path)")
    assert seen == Score(42, {"file": str(snapshot / "reward.py"), "original": 0})
