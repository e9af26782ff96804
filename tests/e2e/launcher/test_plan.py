"""`plan` and dry runs of the largest models, whose estimates take seconds each."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.launcher import LIBRARY, no_network, plan

ROOT = Path(__file__).parents[3]


__all__ = ["no_network"]  # importing the fixture applies it to every test here


@pytest.mark.parametrize(
    "cluster", ["h100", "gb200", *(pytest.param(name, marks=pytest.mark.full) for name in ("h200", "b200", "gh200"))]
)
@pytest.mark.parametrize("recipe", LIBRARY)
def test_every_recipe_plans_fits_and_renders(user, recipe, cluster):
    chosen = [f"recipe={recipe}", f"cluster={cluster}"]
    own = [name for name, service in user.settings(*chosen).services.items() if service.python]
    chosen += [f"services.{name}.python={sys.executable}" for name in own]  # the user has to make those
    estimates = plan(user, *chosen)
    assert estimates["problems"] == [] and estimates["fits"] and 10 < estimates["peak_gib"] < estimates["gpu_gib"]
    assert estimates["cache_sequences"] is None or estimates["cache_sequences"] >= 8
    assert f"--nodes={estimates['nodes']}\n" in user.script(*chosen)


def test_what_does_not_fit_gets_overrides_that_do(user):
    whole = ("recipe=grpo", "model.path=Qwen/Qwen3-235B-A22B", "data.train=data.jsonl", "cluster=h100", "gpus=8")
    estimates = plan(user, *whole)
    assert not estimates["fits"] and estimates["peak_gib"] > 1000 and plan(user, *whole, *estimates["proposal"])["fits"]
    assert "DOES NOT FIT" in user("plan", *whole).stdout


@pytest.mark.parametrize(
    ("arguments", "change"),
    [
        ("model.path=Qwen/Qwen3-235B-A22B nodes=1", "nodes=4"),
        ("model.path=Qwen/Qwen3-32B gpus=2 nodes=1", "gpus=4"),
        ("model.path=Qwen/Qwen3-32B gpus=8 rollout.gpus=4", "rollout.gpus=8"),
        ("model.path=Qwen/Qwen3-32B train.backend=fsdp", "gpus=16"),
        ("model.path=Qwen/Qwen3-32B algorithm.name=sft", "train.optimizer_on_host=true"),
        (
            "model.path=Qwen/Qwen2.5-7B-Instruct gpus=32 model.max_positions=132096 rollout.max_new_tokens=131072",
            "train.cp=8",
        ),
    ],
)
def test_a_proposal_can_be_pasted_after_the_same_arguments(user, arguments, change):
    given = ("recipe=grpo", "data.train=data.jsonl", "cluster=h100", *arguments.split())
    proposal = plan(user, *given)["proposal"]
    assert change in proposal and plan(user, *given, *proposal)["fits"] and user.script(*given, *proposal)


@pytest.mark.parametrize(("suite", "cluster"), [("release", "gb200"), ("performance", "h100")])
def test_the_shipped_suites_are_valid(user, suite, cluster):
    done = user("suite", suite, f"cluster={cluster}", "--dry-run")
    assert "GPU-hours" in done.stdout + done.stderr and "deepseek-v3" in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("arguments", "code"),
    [("plan", 0), ("submit train.tp=3", 2), ("submit train.ttp=2", 2)],
)
def test_planning_and_refusing_import_no_torch(user, arguments, code):
    command = [sys.executable, "-X", "importtime", "-m", "launcher", *arguments.split()]
    command += ["recipe=r.yaml", "cluster=h100", "gpus=4"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    assert done.returncode == code and "launcher" in imported and "torch" not in imported
