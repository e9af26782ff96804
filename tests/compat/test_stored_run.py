"""A run that release 0.1.0 stopped in the middle of a step goes on under today's launcher."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.compat import stored_run
from tests.support.cluster import causes


@pytest.fixture
def user():
    with stored_run.unpacked() as user:
        yield user


def trained(rows):
    return [{key: value for key, value in row.items() if key.startswith("train/")} for row in rows]


@pytest.mark.parametrize("flags", [(), ("--refresh-code",)], ids=["its own trainer", "today's trainer"])
def test_it_resumes_and_ends_like_its_unbroken_twin(user, flags):
    user("resume", "stored", *flags, "--wait")
    run, twin = user.find("stored"), user.folder / "runs/twin"
    assert causes(run.status())[-1] == "completed"
    assert f"continuing from {run.folder}/checkpoints/{stored_run.KEPT_CHECKPOINT}" in run.log(2)
    assert f"PYTHONPATH={run.folder}/code/{1 + len(flags)}" in (run.folder / "job.sbatch").read_text()

    # The twin ran on one kind of CPU, and this one may round differently.
    expected = trained(map(json.loads, (twin / "metrics.jsonl").read_text().splitlines()))
    found = [{key: row[key] for key in old} for row, old in zip(run.metrics(), expected, strict=True)]  # some are newer
    assert found == [pytest.approx(row, rel=1e-4, abs=1e-6) for row in expected]
    weights, twins = (load_file(folder / "hf/model.safetensors") for folder in (run.folder, twin))
    assert weights.keys() == twins.keys()
    for name in weights:
        np.testing.assert_allclose(weights[name], twins[name], atol=1e-5, err_msg=name)


def test_the_commands_that_read_a_run_can_read_it(user):
    status = user.find("stored").status()
    assert (status["state"], status["step"], status["steps"]) == ("failed", 1, 2)
    assert "asked to stop in evaluate" in user("logs", "stored").stdout
    user("report", "stored")
    assert "train/reward" in (user.folder / "runs/stored/report.html").read_text()
    assert status["diagnosis"] == []
    # Its steps again, as if they had earned nothing.
    row = user.find("stored").metrics()[-1] | {"train/reward": 0, "train/truncated_share": 0.98}
    rows = (json.dumps(row | {"step": step}) + "\n" for step in range(1, 7))
    (user.folder / "runs/stored/metrics.jsonl").write_text("".join(rows))
    assert "Raise rollout.max_new_tokens (now 6)" in user("status", "stored").stdout
    assert "the run has trained with 0.05" in user("resume", "stored", "algorithm.kl_coef=0.1", code=2).stderr
