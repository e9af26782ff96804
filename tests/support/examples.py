"""Finds the examples' files and Pythons, and starts their servers by hand."""

import contextlib
import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from launcher.config import paths
from tests.support.cluster import until

RECIPES = paths.shipped("recipes")
# These need an image or a Python of their own, so tests/e2e/examples runs them.
EXAMPLES = ("qwen3-4b-python", "qwen3-4b-openenv", "qwen3-4b-verifiers")
# These shrink a recipe to one rank and a few episodes, but keep its rewards, which --tiny does not.
SMALL = (
    *("cluster.device=cpu", "gpus=1", "gates=[]", "train.steps=2", "train.lr=1e-3", "log.samples=all"),
    *("data.eval=null", "eval.every_steps=0", "algorithm.prompts_per_step=2", "algorithm.samples_per_prompt=4"),
    *(
        "data.max_prompt_tokens=200",
        "rollout.max_new_tokens=8",
        "rollout.max_turns=2",
        "rollout.max_episode_tokens=null",
    ),
)


def python_of(library):
    folder = Path(__file__).parents[2] / ".tools" / library
    if not (folder / ".ready").exists():
        pytest.skip("needs `make example-pythons`")
    return folder / "bin/python"


def command_of(library, *arguments):
    return [python_of(library), RECIPES / library / "server.py", *arguments]


@contextlib.contextmanager
def served(library, *arguments, **variables):
    """Yield the URL of an example's server, and its process."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def listens():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    process = subprocess.Popen(command_of(library, *arguments), env=os.environ | variables | {"PORT": str(port)})
    try:
        until(listens, 180)
        yield f"http://127.0.0.1:{port}", process
    finally:
        process.send_signal(signal.SIGTERM)
        process.wait(60)


def refusal(library, *arguments, **variables):
    """Return what a server says as it refuses to start."""
    done = subprocess.run(command_of(library, *arguments), env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
    return done.stderr


def trained(user, *settings):
    """Run a job of two steps, check that it is sound, and return its episodes."""
    run = user.submit(*settings, "--wait")
    steps = run.metrics()[-2:]
    assert [row["step"] for row in steps] == [1, 2]
    assert all(row["train/prob_error"] < 1.001 and not row["train/reward_faults"] for row in steps)
    printed = (user("samples", run.name, "--step", step, "--json").stdout for step in (1, 2))
    return [json.loads(line) for text in printed for line in text.splitlines()]
