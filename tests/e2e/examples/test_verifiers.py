"""The service that plays a verifiers task set, against an endpoint of the test's own."""

import asyncio
import contextlib
import http.server
import json
import os
import runpy
import select
import socket
import subprocess
import threading

import httpx
import psutil
import pytest

from tests.support import games
from tests.support.cluster import User, until
from tests.support.environments import write
from tests.support.examples import RECIPES, SMALL, command_of, python_of, refusal, served, trained

pytestmark = pytest.mark.full
# Each reward does something that a task set from elsewhere might.
OTHER = """
    import os, socket
    import verifiers.v1 as vf

    __all__ = ["Tasks"]
    SCRIPT = '# /// script\\n# dependencies = ["sympy"]\\n# ///\\nimport sympy; print(sympy.Rational(1, 4).evalf())'

    class Task(vf.Task[vf.TaskData]):
        @vf.reward
        async def reward(self, trace, runtime):
            if self.data.prompt == "script":
                return float((await runtime.run_uv_script(SCRIPT)).stdout)
            socket.create_connection((self.data.prompt, int(os.environ["OTHER_PORT"]))).close()
            return 1.0

    class Tasks(vf.Taskset[Task, vf.TasksetConfig]):
        def load(self):
            return [Task(vf.TaskData(prompt=prompt)) for prompt in ("script", "127.0.0.2", "127.0.0.3")]
"""


class Policy(http.server.BaseHTTPRequestHandler):
    """Counts both items of a question and subtracts. With the key `wrong` it guesses, and with `silent` it waits."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        key, messages = self.headers["authorization"].removeprefix("Bearer "), body["messages"]
        self.server.keys.append(key)
        if key == "silent":
            self.rfile.read(1)
            return self.server.keys.append("hung up")
        counts = [int(each["content"]) for each in messages if each["role"] == "tool"]
        if key == "wrong" or len(counts) == 2:
            delta = {"content": f"It is {counts[0] - counts[1] if counts else 0}."}
        else:
            item = messages[0]["content"].replace("?", "").split()[(5, 10)[len(counts)]]
            function = {"name": body["tools"][0]["function"]["name"], "arguments": json.dumps({"item": item})}
            delta = {"tool_calls": [{"index": 0, "id": item, "type": "function", "function": function}]}
        choice = {"index": 0, "delta": {"role": "assistant"} | delta, "finish_reason": "stop"}
        chunk = {"id": "1", "object": "chat.completion.chunk", "created": 0, "model": "policy", "choices": [choice]}
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.wfile.write(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode())


@contextlib.contextmanager
def playing(monkeypatch, *arguments, **variables):
    """Yield a function that plays an episode, the keys that the endpoint has got, and the service's process."""
    run = runpy.run_path(str(RECIPES / "verifiers/agent.py"))["run"]
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Policy) as policy,
        served("verifiers", *arguments, **variables) as (url, process),
    ):
        policy.keys = []
        threading.Thread(target=policy.serve_forever, daemon=True).start()
        monkeypatch.setenv("RL_SERVICE_VERIFIERS_URL", url)
        try:
            yield (
                lambda key, task: run(f"http://127.0.0.1:{policy.server_port}/v1", key, "policy", task),
                policy.keys,
                process,
            )
        finally:
            policy.shutdown()


def test_episodes_call_the_tool_with_their_own_keys_and_nothing_is_installed(monkeypatch, tmp_path):
    # With an empty PATH there is no shell, uv, pip or curl to install anything with.
    with playing(monkeypatch, "stock", PATH=str(tmp_path), HOME=str(tmp_path)) as (play, keys, process):

        async def episodes():
            assert await asyncio.gather(play("right", 0), play("wrong", 1)) == [1, 0]
            assert sorted(keys) == ["right", "right", "right", "wrong"]
            with pytest.raises(httpx.HTTPStatusError, match="task=72: is not from 0 to 71"):
                await play("right", 72)
            abandoned = asyncio.create_task(play("silent", 0))
            await asyncio.to_thread(until, lambda: "silent" in keys)
            abandoned.cancel()

        (tool,) = psutil.Process(process.pid).children()
        asyncio.run(episodes())
        until(lambda: "hung up" in keys and psutil.Process(process.pid).children() == [tool])
    assert not tool.is_running() and not list(tmp_path.iterdir())


def test_a_task_set_runs_its_scripts_and_reaches_only_the_hosts_that_are_allowed(monkeypatch, tmp_path):
    write(tmp_path / "other.py", OTHER)
    with (
        socket.create_server(("127.0.0.2", 0)) as allowed,
        socket.create_server(("127.0.0.3", port := allowed.getsockname()[1])) as forbidden,
        playing(monkeypatch, "other", "--allow-host", "127.0.0.2", PYTHONPATH=str(tmp_path), OTHER_PORT=str(port)) as (
            play,
            _,
            _,
        ),
    ):
        assert [asyncio.run(play("wrong", task)) for task in (0, 1)] == [0.25, 1]
        with pytest.raises(httpx.HTTPStatusError, match=r"pass --allow-host 127\.0\.0\.3"):
            asyncio.run(play("wrong", 2))
        assert select.select([allowed, forbidden], [], [], 0)[0] == [allowed]


def test_with_a_limit_of_its_own_it_scores_an_episode_as_it_stands(monkeypatch):
    with playing(monkeypatch, "stock", "--limit", "1", "--settings", '{"agent": {"max_turns": 1}}') as (play, keys, _):
        assert asyncio.run(play("right", 0)) == 0 and keys == ["right"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["stock", "--settings", '{"agent": {"runtime": {"type": "docker"}}}'], "the runtime `docker`"),
        (["stock", "--settings", '{"agent": {"harness": {"id": "bash"}}}'], "BashHarness is not supported"),
        (["stock", "--settings", '{"id": "user-sim"}'], "only one is supported"),
        (["missing"], "'missing' not found"),
    ],
)
def test_what_cannot_run_here_is_refused_at_the_start(arguments, said):
    assert said in refusal("verifiers", *arguments)


def test_the_shipped_rows_are_those_that_it_prints():
    printed = subprocess.check_output(command_of("verifiers", "stock", "--rows"), text=True)
    assert printed == (RECIPES / "verifiers/tasks.jsonl").read_text()


def test_the_recipe_trains_on_the_calls_of_verifiers_own_harness(tmp_path):
    calls = [json.dumps({"name": "count", "arguments": {"item": item}}) for item in ("bolts", "nuts", "hinges")]
    model = games.make_calling_model(tmp_path / "model", [f"<tool_call>{call}</tool_call>" for call in calls])
    settings = [
        f"model.path={model}",
        f"services.verifiers.python={python_of('verifiers')}",
        "rollout.stop=</tool_call>",
    ]
    settings += ["algorithm.prompts_per_step=1", "rollout.max_new_tokens=32", "scoring.timeout_seconds=600"]
    episodes = trained(User(tmp_path), "recipe=qwen3-4b-verifiers", *SMALL, *settings)
    results = {each["content"] for episode in episodes for each in episode["conversation"] if each["role"] == "tool"}
    assert results and all(result.isdecimal() for result in results)
    assert {episode["end"] for episode in episodes} == {"done", "max_turns"}
    assert not [
        each
        for each in psutil.process_iter(["environ"])
        if str(tmp_path) in str(each.info["environ"] or {}) and each.pid != os.getpid()
    ]
