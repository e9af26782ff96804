"""A suite on a real Slurm."""

import re
from pathlib import Path

import yaml

from tests.support.launcher import REPORTER

SHAPE = ("cluster=gb200", "cluster.gpus_per_node=1", "gpus=1", "time=30", "name=nightly")


def write(user, runs):
    (user.folder / "base.yaml").write_text("gates: [train/reward@last > 0.5]")
    entries = [
        {"recipe": "base", "label": label, "settings": {"command": ["bash", str(REPORTER), *words.split()]} | more}
        for label, words, more in runs
    ]
    (user.folder / "suite.yaml").write_text(yaml.safe_dump({"runs": entries}))


def test_a_passing_run_a_failing_gate_and_a_preempted_run(user, slurm):
    write(user, [("good", "0.7", {}), ("weak", "0.2", {}), ("preempted", "0.7 stay", {})])
    assert "3 run(s): up to 1.5 GPU-hours" in user("suite", "suite.yaml", *SHAPE, "--no-wait").stdout
    slurm.preempt(user.find("nightly-preempted").said(1, "ready"))

    table = user("suite", "suite.yaml", "--show", "--wait", code=1).stdout
    rows = [re.split("  +", line) for line in table.splitlines()[1:4]]
    assert [row[:4] for row in rows] == [
        ["good", "passed", "1/1", "1"],
        ["weak", "failed", "0/1", "1"],
        ["preempted", "passed", "1/1", "2 (preempted)"],
    ]
    assert all("ended: completed" in Path(row[-1]).read_text() for row in rows)
    assert "weak: gate failed: train/reward@last > 0.5 (0.2)" in table

    write(user, [("good", "0.7", {}), ("weak", "0.9", {}), ("preempted", "0.7 stay", {})])
    said = user("suite", "nightly", "--rerun").stdout
    assert "1 run(s): up to 0.5 GPU-hours" in said and "nightly: 3 passed" in said


def test_a_job_that_slurm_would_refuse_stops_the_suite(user, slurm):
    lost, greedy = {"cluster.partition": "nowhere"}, {"cluster.cpus_per_task": 999}
    huge = {"cluster.sbatch.mem": "999T"}
    write(user, [("good", "0.7", {}), ("lost", "0.7", lost), ("greedy", "0.7", greedy), ("huge", "0.7", huge)])
    error = user("suite", "suite.yaml", *SHAPE, code=2).stderr
    refused = re.findall(r"error: (\w+): cluster=gb200: Slurm would not run", error)
    assert refused == ["lost", "greedy", "huge"]
    # Slurm 22.05 queues a job that no node can hold, and 24.11 refuses it.
    assert re.search("greedy: .*(for ever, with the reason PartitionConfig|configuration is not available)", error)
    assert not slurm.queued() and not (user.folder / "runs").exists()


def test_a_suite_waits_for_a_node_that_is_down(user, slurm):
    write(user, [("good", "0.7", {"cluster.sbatch.nodelist": "n4"})])
    with slurm.down("n4"):
        user("suite", "suite.yaml", *SHAPE, "--no-wait")
        assert "nightly: 1 pending" in user("suite", "nightly", "--show", code=3).stdout
        assert slurm.queued() == [user.find("nightly-good").job_id]
    user("suite", "nightly", "--show", "--wait")
