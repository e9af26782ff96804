"""The cause that the batch script finds for a program's end."""

import pytest

OOM_EVENT = "slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.0. Some of your processes may have been killed"
CUDA = "[rank0]: torch.OutOfMemoryError: CUDA out of memory."
AT_EXIT = "[rank0]:[W1227 10:00:00.1 ProcessGroupNCCL.cpp:1] Warning: destroy_process_group() was not called"


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("echo MemoryError; echo step 2 fine; kill -9 $$", "crash"),
        ("echo MemoryError; kill -SEGV $$", "crash"),
        (f"echo '{CUDA}'; echo 'ValueError: bad'; exit 1", "crash"),
        (f"echo '{OOM_EVENT}'; echo step 2 fine; exit 1", "crash"),
        ("echo 'No space left on device'; echo 'error: execve(): x'; exit 1", "crash"),
        (": >$RL_ATTEMPT_DIR/failure; exit 1", "crash"),
        (f"echo '{CUDA}'; echo '{AT_EXIT}'; exit 1", "out_of_memory"),
        (f"echo '{OOM_EVENT}'; kill -9 $$", "out_of_memory"),
        ("echo 'OSError: [Errno 122] Disk quota exceeded'; exit 1", "storage"),
    ],
)
def test_only_the_end_of_a_program_decides_the_cause(user, program, cause):
    status = user.submit("--wait", "--", "bash", "-c", program, code=1).status()
    assert status["failure"]["cause"] == status["attempts"][0]["cause"] == cause


def test_output_without_line_ends_is_split_and_does_not_reach_the_failure(user):
    run = user.submit("--wait", "--", "bash", "-c", "head -c 3000000 /dev/zero | tr '\\0' x; exit 1", code=1)
    assert max(map(len, run.log(1).splitlines())) < 1_100_000 and run.log(1).count("x") >= 3_000_000
    assert len(run.status()["failure"]["error"]) <= 2000


def test_a_local_run_that_is_renamed_can_be_cancelled(user):
    run = user.submit("name=old", "--", "bash", "-c", "echo ready; sleep 100")
    run.said(1, "ready")
    run.folder = run.folder.rename(run.folder.with_name("new"))
    assert run.status()["state"] == "running"
    user("cancel", "new")
    assert run.status()["state"] == "cancelled" and list(user.folder.glob("runs/*")) == [run.folder]
