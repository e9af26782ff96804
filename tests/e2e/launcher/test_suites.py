"""Suites and sweeps that run on this machine."""

import json
import re

from tests.support.launcher import REPORTER


def recipe(user, name, *words, **more):
    values = {"command": ["bash", str(REPORTER), *words], "gates": ["train/reward@last > 0.5"]}
    user.write(f"ci/{name}.yaml", values | more)


def folders(user):
    return sorted(path.name for path in user.folder.glob("runs/*/"))


def test_only_the_failures_are_run_again(user, monkeypatch):
    recipe(user, "good", "0.7")
    recipe(user, "weak", "0.2")
    recipe(user, "broken", "0.7", "crash")
    published = {"local": {"tokens_per_second_per_gpu": 500, "source": "v1, 8 H100"}}
    user.write("ci/all.yaml", {"runs": [{"recipe": "good", "published": published}, "weak.yaml", "broken"]})
    table = user("suite", "ci/all.yaml", "name=n", code=1).stdout
    assert re.search(r"good +passed +1/1 +1 +0.0 +250.0 +500 +0.50 +v1, 8 H100 +/\S+n-good/logs/attempt-0001", table)
    assert re.search(r"broken +failed +0/1 +1 \(crash\)", table)
    assert "weak: gate failed: train/reward@last > 0.5 (0.2)" in table and "n: 1 passed, 2 failed" in table
    error = user("suite", "ci/all.yaml", "name=n", code=2).stderr
    assert "n-good exists" in error and "choose another name" in error and "nothing was submitted" in error

    monkeypatch.chdir(user.folder / "ci")
    for spec in ("n", "all", "all.yaml", "../runs/n.suite.json"):
        assert user("suite", spec, "--show", code=1).stdout in table
    recipe(user, "weak", "0.8")
    recipe(user, "broken", "0.8")
    assert "has not failed" in user("suite", "n", "--rerun", "--only", "good", code=2).stderr
    assert "rerun it from there" in user("suite", "n", "--rerun", "time=5", code=2).stderr
    result = json.loads(user("suite", "n", "--rerun", "--json").stdout)
    assert result["passed"] and [run["run"] for run in result["runs"]] == ["n-good", "n-weak-rerun1", "n-broken-rerun1"]
    assert "nothing has failed" in user("suite", "n", "--rerun").stderr and len(folders(user)) == 5


def test_a_sweep_is_judged_as_a_suite(user):
    arguments = ("name=s", "gates=train/reward@3 > 0.5", "--sweep", "cluster.env.R=0.2,0.7", "--wait", "--json")
    result = json.loads(user("submit", *arguments, "--", "bash", "-c", f"bash {REPORTER} $R", code=1).stdout)
    assert [(run["run"], run["verdict"]) for run in result["runs"]] == [("s-R-0.2", "failed"), ("s-R-0.7", "passed")]
    user("suite", "s", "--rerun", "gates=train/reward@3 > 0.1")
    assert folders(user) == ["s-R-0.2", "s-R-0.2-rerun1", "s-R-0.7"]
