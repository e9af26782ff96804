"""What Slurm does to a job, and the run going on by itself."""

import pytest

from tests.support.cluster import causes

SENDS_USER_SIGNAL = "SlurmctldParameters=preempt_send_user_signal"
PARTITIONS = ["requeue", "cancel", "requeue-grace", "cancel-grace"]
full = pytest.mark.full


@pytest.mark.parametrize(
    ("slurm", "partition", "requeue"),
    [
        *(("", partition, "true") for partition in PARTITIONS),
        ("", "cancel", "false"),
        *(pytest.param("", name, "false", marks=full) for name in PARTITIONS if name != "cancel"),
        *((SENDS_USER_SIGNAL, partition, "true") for partition in PARTITIONS[:2]),
        *(pytest.param(SENDS_USER_SIGNAL, partition, "true", marks=full) for partition in PARTITIONS[2:]),
    ],
    indirect=["slurm"],
)
def test_a_preempted_run_saves_and_goes_on_exactly_once(slurm, start, partition, requeue):
    run = start("save done", f"cluster.partition={partition}", f"cluster.requeue={requeue}")
    slurm.preempt(run.said(1, "ready", 2))
    status = run.end()
    assert causes(status) == ["preempted", "completed"]
    assert (run.folder / "checkpoints/1").exists()
    assert (status["job_id"] == run.job_id) == (requeue == "true")
    # Slurm 24.11 keeps the mark of such a preemption when any job requeues itself, and shows it when the job ends.
    stays_marked = (partition, requeue) == ("cancel-grace", "true") and " 24.11" in slurm("sinfo", "--version")
    assert slurm.accounted(status["job_id"])[-1] == ("PREEMPTED" if stays_marked else "COMPLETED")
    run.until(lambda: not slurm.queued())
    assert len(run.status()["attempts"]) == 2


@pytest.mark.parametrize("slurm", ["", SENDS_USER_SIGNAL], indirect=True)
def test_ranks_that_outlive_the_kill_do_not_lose_the_run(slurm, start):
    run = start("deaf done", "cluster.partition=cancel")
    slurm.preempt(run.said(1, "ready", 2))
    assert causes(run.end()) == ["preempted", "completed"]


def test_preemptions_use_none_of_the_crash_budget_and_progress_makes_them_free(slurm, start):
    run = start("save save save save done", "retry.crashes=0", "retry.preemptions=0")
    for attempt in range(1, 5):
        slurm.preempt(run.said(attempt, "ready", 2))
    status = run.end()
    assert causes(status) == ["preempted"] * 4 + ["completed"]
    assert [attempt["slurm_state"] for attempt in status["attempts"]] == ["PREEMPTED"] * 4 + ["COMPLETED"]


def test_attempts_that_save_nothing_come_to_an_end(slurm, start):
    run = start("quit", "retry.preemptions=1")
    for attempt in (1, 2):
        slurm.preempt(run.said(attempt, "ready", 2))
    status = run.end("failed")
    assert causes(status) == ["preempted"] * 2
    assert "retry.preemptions=1" in status["reason"]
    assert slurm.accounted(run.job_id)[-1] == "FAILED"


@pytest.mark.parametrize("action", ["save", pytest.param("deaf", marks=full)])
def test_a_run_goes_on_after_its_time_limit(start, action):
    run = start(f"{action} done", "time=1", "retry.crashes=0")
    assert causes(run.end()) == ["time_limit", "completed"]
    assert ("got SIGUSR2" in run.log(1)) == (action == "save")


@pytest.mark.parametrize(("node", "requeue"), [("n1", "true"), ("n2", "true"), ("n1", "false")])
def test_a_run_goes_on_after_a_node_fails(slurm, start, node, requeue):
    run = start("quit done", f"cluster.requeue={requeue}", "retry.crashes=0")
    run.said(1, f"ready on {node}")
    run.said(1, "ready", 2)
    with slurm.down(node):
        status = run.end()
    assert causes(status) == ["node_failure", "completed"]


def test_a_site_that_switches_requeue_off_gets_a_successor(slurm, start):
    run = start("save done", "cluster.sbatch.hold=true")
    slurm("scontrol", "update", f"JobId={run.job_id}", "Requeue=0")
    slurm("scontrol", "release", run.job_id)
    slurm.preempt(run.said(1, "ready", 2))
    assert causes(run.end()) == ["preempted", "completed"]


def test_a_refused_requeue_falls_back_on_a_new_job(user, start):
    user.on_path("scontrol", '[[ $1 != requeue ]] && PATH=${PATH#*:} exec scontrol "$@"')
    status = start("crash done").end()
    assert causes(status) == ["crash", "completed"]
    assert len({attempt["job_id"] for attempt in status["attempts"]}) == 2


def test_ranks_without_slurm_commands_in_a_path_with_spaces_are_requeued(slurm, user):
    user.profile(
        "boxed", "extends: h100\ngpus_per_node: 1\nwrapper: [env, PATH=/nowhere, /bin/bash, -c, '/bin/\"$@\"', '-']"
    )
    work = "command -v scontrol || echo no slurm; ((RL_ATTEMPT == 2)) || /bin/sleep 100"
    run = user.submit("cluster=boxed", "runs_dir=my 'runs'", "name=a $(b) #c", "--", "/bin/bash", "-c", work)
    slurm.preempt(run.said(1, "no slurm"))
    assert causes(run.end()) == ["preempted", "completed"]
    assert run.folder == user.folder / "my 'runs'" / "a $(b) #c"


def test_a_program_that_watches_the_stop_file_is_stopped_without_a_signal_to_its_children(slurm, start):
    run = start("watch done", "gpus=1")
    slurm("scancel", "--batch", "--signal=USR2", run.said(1, "ready"))
    assert causes(run.end()) == ["requeued", "completed"]
    assert "got SIGUSR2" in run.log(1) and "the child is alive" in run.log(1)
