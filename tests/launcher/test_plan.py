"""`plan`, the shipped recipes, and their shrunken forms, before any job."""

import json
import socket

import pytest

from launcher import places

BASES = ("grpo", "openmath", "quickstart")
LIBRARY = [name for name in places.names("recipes") if name not in BASES and not name.startswith("small-")]


@pytest.fixture(autouse=True)
def no_network(monkeypatch, tmp_path):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it asked the network"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


def plan(user, *arguments):
    return json.loads(user("plan", "--json", *arguments).stdout)


@pytest.mark.parametrize("cluster", ["h100", "gb200"])
@pytest.mark.parametrize("recipe", LIBRARY)
def test_every_recipe_plans_fits_and_renders(user, recipe, cluster):
    figures = plan(user, f"recipe={recipe}", f"cluster={cluster}")
    assert figures["problems"] == [] and figures["fits"] and 10 < figures["peak_gib"] < figures["gpu_gib"]
    assert f"--nodes={figures['nodes']}\n" in user.script(f"recipe={recipe}", f"cluster={cluster}")


def test_the_library_has_every_row_and_is_listed(user):
    listed = user("list").stdout
    assert len(LIBRARY) == 17 and all(f"recipe={name} " in listed for name in LIBRARY) and "cluster=gb200" in listed


@pytest.mark.parametrize(
    ("recipe", "billions"),
    [
        ("qwen3-235b", 235.1),
        ("deepseek-v3", 671.0),
        ("gpt-oss-20b", 20.9),
        ("gemma3-27b", 27.0),
        ("qwen2.5-vl-7b", 8.3),
    ],
)
def test_the_shipped_shapes_have_the_published_sizes(user, recipe, billions):
    assert round(plan(user, f"recipe={recipe}", "cluster=gb200")["parameters"] / 1e9, 1) == billions


def test_what_does_not_fit_gets_overrides_that_do(user):
    whole = ("recipe=grpo", "model.path=Qwen/Qwen3-235B-A22B", "data.train=data.jsonl", "cluster=h100", "gpus=8")
    figures = plan(user, *whole)
    assert not figures["fits"] and figures["peak_gib"] > 1000 and plan(user, *whole, *figures["proposal"])["fits"]
    assert "DOES NOT FIT" in user("plan", *whole).stdout


def test_the_cheapest_remedy_comes_first(user):
    seven = ("recipe=grpo", "model.path=Qwen/Qwen2.5-7B-Instruct", "data.train=data.jsonl", "cluster=h100")
    assert plan(user, *seven, "train.micro_batch_tokens=4096")["proposal"] == ["train.optimizer_on_host=true"]
    assert plan(user, *seven, "train.micro_batch_tokens=65536")["proposal"] == ["train.micro_batch_tokens=2048"]


def test_submit_warns_with_the_figures_and_refuses_an_impossible_layout(user):
    tight = ("recipe=r.yaml", "cluster=h100", "gpus=4")
    said = user("submit", "--dry-run", *tight, "cluster.gpu_memory_gib=4.001").stderr
    assert "may not fit" in said and "GiB of a GPU's 4.0" in said and not user("submit", "--dry-run", *tight).stderr
    assert "train.tp=3: does not divide the 4 ranks; make it one of 1, 2, 4" in user.refused(*tight, "train.tp=3")
    assert "train.tp=3: does not divide" in user("plan", *tight, "train.tp=3", code=2).stderr
    assert "did you mean train.tp?" in user.refused(*tight, "train.ttp=2")


def test_groups_that_leave_an_nvlink_domain_are_marked(user):
    found = {name: plan(user, "recipe=qwen3-235b", f"cluster={name}")["within_nvlink"] for name in ("h100", "gb200")}
    assert found["h100"] == {"train.tp": True, "train.ep": False, "rollout.tp": False}
    assert found["gb200"] == {"train.tp": True, "train.ep": True, "rollout.tp": True}


@pytest.mark.parametrize(("suite", "cluster"), [("release", "gb200"), ("performance", "h100")])
def test_the_shipped_suites_are_valid(user, suite, cluster):
    done = user("suite", suite, f"cluster={cluster}", "--dry-run")
    assert "GPU-hours" in done.stdout + done.stderr and "deepseek-v3" in done.stdout + done.stderr
