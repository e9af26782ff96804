"""Stopping a run for good, and starting it again on purpose."""

import json

import pytest

from tests.support.cluster import causes
from tests.support.launcher import NO_ACCOUNTING


@pytest.mark.parametrize(
    ("slurm", "requeue", "action"),
    [("", "true", "save"), ("", "false", "save"), ("", "false", "deaf"), (NO_ACCOUNTING, "false", "save")],
    indirect=["slurm"],
)
def test_scancel_is_final(slurm, start, requeue, action):
    run = start(action, f"cluster.requeue={requeue}")
    slurm("scancel", run.said(1, "ready", 2))
    assert causes(run.end("cancelled")) == ["cancelled"]
    assert not slurm.queued()


def test_scancel_during_the_grace_period_is_final(slurm, start):
    run = start("deaf", "cluster.partition=cancel-grace")
    slurm.preempt(run.said(1, "ready", 2))
    run.until(lambda: slurm.job(run.job_id)["PreemptTime"] != "None")
    slurm("scancel", run.job_id)
    assert len(run.end("cancelled")["attempts"]) == 1


def test_cancelling_between_attempts(slurm, user, start):
    run = start("crash done")
    run.until(lambda: slurm.job(run.job_id)["Restarts"] == "1")
    slurm("scontrol", "hold", run.job_id)
    user("cancel", run.name)
    assert (run.status()["state"], slurm.queued()) == ("cancelled", [])


@pytest.mark.parametrize("requeue", ["true", "false"])
def test_a_cancelled_run_resumes_by_any_job_id_or_by_plain_sbatch(slurm, user, start, tmp_path_factory, requeue):
    run = start("save save done", f"cluster.requeue={requeue}")
    run.said(1, "ready", 2)
    assert "cancel it first" in user("resume", run.job_id, code=2).stderr
    user("cancel", run.job_id)
    assert (run.status()["state"], slurm.queued()) == ("cancelled", [])
    first_log = run.log(1)

    second = json.loads(user("resume", run.job_id, "--json").stdout)
    assert second["run_dir"] == str(run.folder) and second["job_id"] == run.said(2, "ready", 2) != run.job_id
    intruder = slurm("sbatch", "--parsable", run.folder / "job.sbatch")
    run.until(lambda: slurm.accounted(intruder) == ["FAILED"])
    assert "still writing" in (run.folder / f"logs/slurm-{intruder}.out").read_text()
    user("cancel", second["job_id"])

    third = slurm("sbatch", "--parsable", run.folder / "job.sbatch")
    status = run.end()
    assert (causes(status), status["job_id"], run.log(1)) == (["cancelled", "cancelled", "completed"], third, first_log)

    # From another folder, for someone who has no index of runs.
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    user.env["XDG_STATE_HOME"] = str(elsewhere)
    for job_id in (run.job_id, second["job_id"], third):
        assert json.loads(user("status", job_id, "--json", cwd=elsewhere).stdout)["run_dir"] == str(run.folder)

    again = slurm("sbatch", "--parsable", run.folder / "job.sbatch")
    run.until(lambda: slurm.accounted(again) == ["COMPLETED"])
    assert len(run.status()["attempts"]) == 3
