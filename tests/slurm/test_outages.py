"""Slurm's controller is away, or does not confirm what it has done."""

import json
import shutil

import pytest

from tests.support.cluster import causes, until

ONE_RANK = ("cluster=gb200", "gpus=1")
NO_CONTACT = "Unable to contact slurm controller (connect failure)"
TIMED_OUT = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"
NAMED = "Slurm's controller does not respond"


@pytest.fixture
def outage(user):
    """A file. While it exists, Slurm's commands fail at once, where the real ones would take 10 s to give up."""
    flag = user.folder / "outage"
    for name in ("sbatch", "scontrol", "squeue", "scancel", "sinfo"):
        away = f'[[ -e {flag} && $* != *--version ]] && {{ echo "{name}: error: {NO_CONTACT}" >&2; exit 1; }}'
        user.on_path(name, f'{away}\nexec {shutil.which(name)} "$@"')
    return flag


def test_a_job_waits_for_the_controller_at_its_start_and_at_its_end(slurm, user, outage):
    once = user.folder / "once"
    refusal = f"srun: error: Unable to confirm allocation for job 1: {NO_CONTACT}"
    user.on_path(
        "srun", f'mkdir {once} 2>/dev/null && echo "{refusal}" >&2 && exit 1; exec {shutil.which("srun")} "$@"'
    )
    work = f"((RL_ATTEMPT == 2)) || {{ touch {outage}; exit 75; }}"
    run = user.submit(*ONE_RANK, "retry.crashes=0", "cluster.sbatch.hold=true", "--", "bash", "-c", work)
    outage.touch()
    slurm("scontrol", "release", run.job_id)
    run.said(1, "the job waits for it")
    outage.unlink()
    run.said(1, "starting the ranks again")
    run.said(1, "the job waits for it", 3)
    assert run.status()["state"] == "running"
    outage.unlink()
    status = run.end()
    assert causes(status) == ["requeued", "completed"] and status["job_id"] == run.job_id
    assert "controller did not respond" in status["attempts"][0]["notices"][0]


@pytest.mark.full
def test_a_job_that_is_cancelled_while_it_tries_to_requeue_stays_cancelled(slurm, user, start):
    away = f'[[ $1 == requeue && ! -e {user.folder}/back ]] && echo "Unexpected message received" >&2 && exit 1'
    user.on_path("scontrol", f'{away}; exec {shutil.which("scontrol")} "$@"')
    run = start("crash done", "gpus=1")
    run.said(1, "the job waits for it", 1)
    slurm("scancel", run.job_id)
    (user.folder / "back").touch()
    assert causes(run.end("cancelled")) == ["cancelled"] and not slurm.queued()


def test_commands_name_the_outage_and_a_failed_cancel_leaves_no_mark(slurm, user, start, outage):
    run = start("save done", "gpus=1")
    run.said(1, "ready")
    run.until(lambda: slurm.accounted(run.job_id) == ["RUNNING"])
    outage.touch()
    for command in (("cancel", run.name), ("resume", run.name), ("submit", *ONE_RANK, "name=x", "--", "true")):
        error = user(*command, code=2).stderr
        assert NAMED in error and "is yours" not in error and "change gpus" not in error
    assert NAMED in user("submit", "--dry-run", *ONE_RANK, "--", "true").stderr
    listing = user("status", "--json")
    assert NAMED in listing.stderr
    assert [(one["state"], one["controller_away"]) for one in json.loads(listing.stdout)] == [("running", True)]
    outage.unlink()
    slurm.preempt(run.job_id)
    assert causes(run.end()) == ["preempted", "completed"]


@pytest.mark.parametrize("visible", [True, False], ids=["found at once", "found late"])
def test_a_successor_that_sbatch_did_not_confirm_is_the_only_one(slurm, user, start, visible):
    sbatch, once = shutil.which("sbatch"), user.folder / "once"
    unconfirmed = f'{{ {sbatch} "$@" >/dev/null; echo "{TIMED_OUT}" >&2; exit 1; }}'
    user.on_path("sbatch", f'[[ $* == *--after* ]] && mkdir {once} 2>/dev/null && {unconfirmed}; exec {sbatch} "$@"')
    if not visible:
        blind = f"[[ $* == *PENDING* ]] && mkdir {once}/more 2>/dev/null && exit"
        user.on_path("squeue", f'{blind}; exec {shutil.which("squeue")} "$@"')
    run = start("save", "gpus=1", "cluster.requeue=false")
    run.said(1, "ready")
    assert sorted(slurm.queued()) == (run.folder / "jobs").read_text().split()[::2] and len(slurm.queued()) == 2


@pytest.mark.parametrize(
    ("ending", "code", "words"),
    [
        (f'echo "{TIMED_OUT}" >&2; exit 1', 2, NAMED),
        ("kill -INT $PPID; exec sleep 100", 130, "interrupted"),
        ("true", 2, "printed no job id"),
    ],
    ids=["time-out", "Ctrl-C", "no id"],
)
def test_a_job_that_sbatch_did_not_confirm_is_cancelled(slurm, user, ending, code, words):
    user.on_path("sbatch", f'{shutil.which("sbatch")} "$@" >/dev/null; {ending}')
    command = ("submit", *ONE_RANK, "name=x", "cluster.sbatch.hold=true", "--", "true")
    error = user(*command, code=code, under=("env", "--default-signal=INT")).stderr  # a background job ignores it
    assert words in error and "so it was cancelled" in error and "change gpus" not in error
    assert not slurm.queued() and not (user.folder / "runs/x").exists()


def test_a_job_that_has_started_before_sbatch_times_out_is_kept(user):
    started = f"until [[ -e {user.folder}/runs/x/attempts/0001 ]]; do sleep 0.1; done"
    user.on_path("sbatch", f'{shutil.which("sbatch")} "$@" >/dev/null; {started}; echo "{TIMED_OUT}" >&2; exit 1')
    run = user.submit(*ONE_RANK, "name=x", "--wait", "--", "true")
    assert run.said(1, "completed") == run.job_id


def test_a_job_that_surfaces_later_does_not_run_as_the_next_run_of_that_name(slurm, user):
    held = (*ONE_RANK, "name=x", "cluster.sbatch.hold=true", "--", "echo")
    user.on_path("sbatch", f'{shutil.which("sbatch")} "$@" >/dev/null; echo "{TIMED_OUT}" >&2; exit 1')
    user.on_path("squeue", "exit 1")
    user("submit", *held, "FIRST", code=2)
    shutil.rmtree(user.folder / "bin")
    (ghost,) = slurm.queued()
    run = user.submit(*held, "SECOND")
    assert run.status()["live_jobs"] == [run.job_id]
    slurm("scontrol", "release", ghost)
    run.until(lambda: slurm.queued() == [run.job_id])
    slurm("scontrol", "release", run.job_id)
    assert len(run.end()["attempts"]) == 1 and "SECOND" in run.log(1)


@pytest.mark.full
@pytest.mark.parametrize(("paused", "requeue"), [(False, "true"), (True, "false")])
def test_a_run_outlives_a_real_outage(slurm, user, paused, requeue):
    """The first attempt ends during one outage, and the second must start during another."""
    wait_for = "touch at-{0}; until [[ -e go-{0} ]]; do sleep 0.1; done"
    setup = f"cluster.setup=if ((RL_ATTEMPT == 2)); then {wait_for.format(2)}; fi"
    work = f"((RL_ATTEMPT == 2)) || {{ {wait_for.format(1)}; exit 75; }}"
    run = user.submit(*ONE_RANK, f"cluster.requeue={requeue}", "retry.crashes=0", setup, "--", "bash", "-c", work)
    for attempt in (1, 2):
        run.until((user.folder / f"at-{attempt}").exists)
        with slurm.controller_away(paused):
            (user.folder / f"go-{attempt}").touch()
            assert NAMED in user("status").stderr
            run.said(attempt, "the job waits for it")
    assert causes(run.end()) == ["requeued", "completed"]


@pytest.mark.full
def test_a_submission_to_a_paused_controller_never_runs(slurm, user):
    with slurm.controller_away(paused=True):
        error = user("submit", "cluster=gb200", "name=x", "--", "touch", user.folder / "ran", code=2).stderr
    assert NAMED in error and "it will do no work" in error
    until(lambda: str(user.folder) in slurm("squeue", "-h", "--states=failed,cancelled", "-o", "%Z"))
    assert not (user.folder / "ran").exists() and not (user.folder / "runs/x").exists()
