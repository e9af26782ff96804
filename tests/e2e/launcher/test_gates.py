"""The verdicts on the gates of runs on this machine."""

import json

from tests.support.launcher import REPORTER


def test_wait_and_status_give_the_verdicts(user):
    both = "gates=[train/reward@last > 0.5, max(train/reward) < 1]"
    user("submit", "name=good", both, "--wait", "--", "bash", REPORTER, "0.7")
    said = user("submit", "name=weak", both, "--wait", "--", "bash", REPORTER, "0.2", code=1).stderr
    assert "weak: completed" in said and "gate failed: train/reward@last > 0.5 (0.2)" in said
    found = json.loads(user("status", "weak", "--json").stdout)["gates"]
    assert [(gate["passed"], gate["value"]) for gate in found] == [(False, 0.2), (True, 0.2)]
    assert "train/reward@last > 0.5  failed   0.2" in user("status", "weak").stdout
