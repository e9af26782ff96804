"""Which failures are tried again, how often, and what the user is told."""

import pytest

from tests.support.cluster import causes


def test_a_crash_is_named_and_retried_up_to_the_budget(slurm, user, start):
    run = start("crash")
    status = run.end("failed")
    assert causes(status) == ["crash"] * 3
    assert (status["failure"]["rank"], status["reason"][:15]) == (1, "retry.crashes=2")
    assert "RuntimeError: the last rank broke" in status["failure"]["error"]
    assert "Traceback" in run.log(3)
    assert slurm.accounted(status["job_id"])[-1] == "FAILED"
    assert "crash in rank 1" in user("status", run.name).stdout
    assert not slurm.queued()


def test_progress_refills_the_crash_budget(start):
    assert causes(start("crash save-crash done", "retry.crashes=1").end()) == ["crash", "crash", "completed"]


def test_saving_the_same_checkpoint_at_every_crash_is_no_progress(start):
    status = start("resave-crash resave-crash done", "retry.crashes=1").end("failed")
    assert causes(status) == ["crash"] * 2


def test_hangs_are_retried_within_the_crash_budget(start):
    assert causes(start("hang", "retry.crashes=1").end("failed")) == ["hang"] * 2


@pytest.mark.parametrize(
    ("setting", "error"),
    [
        ("cluster.srun.no-such-option=1", "unrecognized option '--no-such-option"),
        ("cluster.srun.cpu-bind=wrong", "--cpu-bind"),
        ("cluster.wrapper=no-such-wrapper", "cannot start no-such-wrapper"),
    ],
)
def test_what_keeps_srun_from_starting_the_ranks_is_named_and_not_retried(start, setting, error):
    status = start("done", setting).end("failed")
    assert causes(status) == ["user_error"] and error in status["failure"]["error"]


def test_a_node_that_keeps_failing_is_left_out(start):
    status = start("hate-n1", "gpus=1").end()
    assert [(attempt["nodes"], attempt["excluded"]) for attempt in status["attempts"]] == [
        ("n1", None),
        ("n1", "n1"),
        ("n2", None),
    ]


def test_a_node_that_the_job_cannot_do_without_stays(start):
    status = start("crash crash done", "gpus=4").end()
    assert [attempt["excluded"] for attempt in status["attempts"]] == [None] * 3


def test_running_out_of_memory_is_not_retried(start):
    status = start("memory").end("failed")
    assert causes(status) == ["out_of_memory"]
    assert "use smaller batches" in status["failure"]["error"]


@pytest.mark.parametrize("requeue", ["true", "false"])
def test_a_program_that_does_not_exist_is_not_retried(slurm, user, requeue):
    run = user.submit("cluster=gb200", f"cluster.requeue={requeue}", "--wait", "--", "no-such-program", code=1)
    status = run.status()
    assert (status["state"], causes(status)) == ("failed", ["user_error"])
    assert "no-such-program" in status["failure"]["error"]
    assert slurm.accounted(run.job_id) == ["FAILED"]
    run.until(lambda: not slurm.queued())


def test_a_failing_set_up_line_is_named(start):
    status = start("done", "cluster.setup=cat /no/such/file").end("failed")
    assert causes(status) == ["user_error"]
    assert "cluster.setup" in status["failure"]["error"] and "/no/such/file" in status["failure"]["error"]


def test_a_job_that_sbatch_refuses_leaves_nothing_behind(slurm, user):
    error = user("submit", "cluster=gb200", "cluster.partition=nowhere", "name=x", "--", "true", code=2).stderr
    assert len(error.splitlines()) == 1 and "--partition=nowhere" in error
    assert not (user.folder / "runs/x").exists() and not slurm.queued()
