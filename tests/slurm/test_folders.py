"""A run directory that is moved, is copied or fills up."""

import contextlib
import json
import shutil
import subprocess

import pytest

from tests.support.cluster import causes


def test_a_renamed_run_goes_on_and_can_be_cancelled(slurm, user, start):
    run = start("save", "gpus=1", "runs_dir=elsewhere", "name=old")
    run.said(1, "ready")
    old, run.folder = run.folder, run.folder.rename(run.folder.with_name("new"))
    assert user.find("new").status()["state"] == "running"
    run.said(1, "is a link to")
    slurm("scancel", "--signal=USR2", run.job_id)
    run.said(2, "ready")
    assert [one["run"] for one in json.loads(user("status", "--json").stdout)] == ["new"]
    user("cancel", "new")
    assert causes(run.end("cancelled")) == ["requeued", "cancelled"]
    assert not slurm.queued() and list(old.parent.iterdir()) == [run.folder]
    assert user.find("new").job_id == run.job_id and user.find(run.job_id).name == "new"


@pytest.mark.full
def test_a_run_whose_old_path_is_gone_is_found_and_not_retried(slurm, user, start):
    running, waiting = start("watch", "gpus=1"), start("done", "gpus=1", "cluster.sbatch.hold=true")
    running.said(1, "ready")
    moved = (user.folder / "runs").rename(user.folder / "moved")
    running.folder, waiting.folder = moved / running.name, moved / waiting.name
    assert "was moved away" in running.end("failed")["failure"]["error"]
    assert waiting.status()["state"] == "pending" and "was moved from" in waiting.status()["notices"][0]
    user("cancel", waiting.folder)
    assert not slurm.queued() and not (user.folder / "runs").exists()


def test_a_copy_never_acts_on_the_original(slurm, user, start):
    run = start("save done", "gpus=1")
    run.said(1, "ready")
    copy = shutil.copytree(run.folder, run.folder.with_name("copy"), symlinks=True)
    assert "is not running" in user("cancel", "copy").stderr and slurm.queued() == [run.job_id]
    user("cancel", run.name)
    slurm("sbatch", "--wait", copy / "job.sbatch", check=False)
    assert "use `resume`" in (copy / "logs/refused.out").read_text()
    user("resume", "copy", "--wait")
    assert causes(run.end("cancelled")) == ["cancelled"] and (copy / "attempts/0002").exists()


@pytest.fixture
def disk(tmp_path):
    """A file system of 2 MiB."""
    (folder := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk):
    with contextlib.suppress(OSError):
        (disk / "filler").write_bytes(bytes(4 << 20))


def assert_named(status):
    assert (status["state"], status["failure"]["cause"]) == ("failed", "storage")
    assert "is full" in status["failure"]["error"] and "resume" in status["failure"]["error"]


@pytest.mark.parametrize("cluster", ["gb200", "local"])
def test_a_full_disk_is_named_and_the_run_resumes_when_there_is_space(user, disk, cluster):
    # The output is more than a pipe holds, and none of it reaches the log.
    work = f"((RL_ATTEMPT == 2)) || {{ cat /dev/zero >{disk}/filler; seq 99999; exit 1; }}"
    run = user.submit(f"cluster={cluster}", "gpus=1", f"runs_dir={disk}", "--wait", "--", "bash", "-c", work, code=1)
    assert_named(status := run.status())
    assert causes(status) == ["storage"]
    for command in (("resume", run.name), ("submit", f"runs_dir={disk}", "--", "true")):
        assert "the disk is full" in user(*command, code=2).stderr
    (disk / "filler").unlink()
    user("resume", run.name, "--wait")
    assert causes(run.status()) == ["storage", "completed"]


@pytest.mark.full
def test_a_disk_that_fills_while_the_job_waits_is_named_and_cancel_still_works(slurm, user, start, disk):
    first, second = (start("done", "gpus=1", f"runs_dir={disk}", "cluster.sbatch.hold=true") for _ in range(2))
    fill(disk)
    user("cancel", second.name)
    slurm("scontrol", "release", first.job_id)
    assert_named(first.end("failed"))
    second.end("cancelled")
