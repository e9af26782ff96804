"""`status` and `logs`."""

import json
import shutil

import pytest

from tests.support.cluster import causes
from tests.support.launcher import NO_ACCOUNTING


def test_submit_returns_at_once_from_a_full_cluster_and_status_gives_the_reason(slurm, user):
    blocker = slurm(
        "sbatch", "--parsable", "-p", "high", "-N4", "--exclusive", "-o", "/dev/null", "--wrap", "sleep 300"
    )
    printed = user("submit", "cluster=gb200", "name=waits", "--", "true").stdout
    status = json.loads(user("status", "waits", "--json").stdout)
    assert (status["state"], status["attempts"]) == ("pending", [])
    assert f"job {status['job_id']}" in printed and "logs/attempt-0001.log" in printed
    assert "no log yet" in user("logs", "waits").stderr
    slurm("scontrol", "hold", status["job_id"])
    assert "JobHeld" in user("status").stdout
    slurm("scancel", blocker)
    slurm("scontrol", "release", status["job_id"])
    assert "ended: completed" in user("logs", "waits", "--follow").stdout


def test_logs_follow_across_a_requeue_and_filter_by_rank_and_attempt(user, start):
    run = start("crash done")
    followed = user("logs", run.job_id, "--follow").stdout
    assert followed == user("logs", run.name).stdout == run.log(1) + run.log(2)
    assert "the last rank broke" in user("logs", run.name, "--rank", 1).stdout
    assert "the last rank broke" not in user("logs", run.name, "--rank", 0).stdout
    assert user("logs", run.name, "--attempt", 2).stdout == run.log(2)
    assert "2 attempt(s)" in user("logs", run.name, "--attempt", 3, code=2).stderr
    assert "2 rank(s)" in user("logs", run.name, "--rank", 2, code=2).stderr


def test_fifty_runs_cost_one_sacct_call(user, start):
    run = start("done")
    run.end()
    for number in range(49):
        copy = shutil.copytree(run.folder, run.folder.with_name(f"copy-{number}"), symlinks=True)
        (copy / "jobs").write_text(f"{9000 + number} submitted\n")
    for name in ("sacct", "squeue"):
        user.on_path(name, f'echo {name} >>"{user.folder}/calls"; exec {shutil.which(name)} "$@"')
    assert len(json.loads(user("status", "--json").stdout)) == 50
    assert sorted((user.folder / "calls").read_text().split()) == ["sacct", "squeue"]


@pytest.mark.parametrize("slurm", [NO_ACCOUNTING], indirect=True)
def test_without_accounting_a_run_survives_and_status_says_so_once(slurm, user, start):
    runs = [start("save done", "cluster.partition=cancel"), start("done")]
    slurm.preempt(runs[0].said(1, "ready", 2))
    assert causes(runs[0].end()) == ["preempted", "completed"]
    listing = user("status")
    assert listing.stdout.count("completed") == 2 and listing.stderr.count("sacct is off") == 1
    assert runs[0].name in user("status", runs[0].job_id).stdout


def test_a_slow_sacct_is_not_waited_for(user, start):
    run = start("save")
    run.said(1, "ready", 2)
    user.on_path("sacct", "exec sleep 1000")
    listing = user("status")
    assert "running" in listing.stdout and "squeue" in listing.stderr


def test_a_link_to_a_run_is_that_run(user, start):
    run = start("save")
    run.said(1, "ready", 2)
    (user.folder / "runs/latest").symlink_to(run.name)
    status = user.find("latest").status()
    assert (status["run"], status["state"]) == (run.name, "running")
    assert [(one["run"], one["state"]) for one in json.loads(user("status", "--json").stdout)] == [
        (run.name, "running")
    ]
