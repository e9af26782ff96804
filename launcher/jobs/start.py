"""Starts a run's batch script, as a Slurm job or as a process."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator

from launcher import console, slurm
from launcher.jobs import script
from launcher.runs import InterruptError, Run, Submission, registry


def job(run: Run, job: script.Job, text: str) -> Submission:
    """Start the batch script `text`, which the run directory already holds, and record the job there."""
    run.check_space()
    run.disk_full.unlink(missing_ok=True)
    if job.mode == "batch":
        return _queue(run, job, text)
    return _remembered(run, _spawn(run, job))


def _remembered(run: Run, submission: Submission) -> Submission:
    run.add(submission)
    registry.remember(run)
    return submission


def _queue(run: Run, job: script.Job, text: str) -> Submission:
    """Queue the job, or raise an error and leave none that could run.

    sbatch can fail although Slurm has taken the job. So the job gets a ticket, which is an empty folder, and runs only
    if it can put its id there. Removing the folder withdraws the job without the controller's help.
    """
    from launcher.jobs.executor import ScriptExecutor

    executor, ticket = ScriptExecutor(run.folder / "logs"), run.folder / ".tickets" / os.urandom(8).hex()
    ticket.mkdir(parents=True)
    try:
        with _interruptible():
            queued = executor.sbatch(job, text, "--ticket", ticket.name)
        return _remembered(run, Submission(queued.job_id, "submitted"))
    except Exception as error:
        try:
            ticket.rmdir()
        except OSError:
            for started in ticket.iterdir():
                console.notice(f"sbatch did not confirm job {started.name}, but it has started, so the run continues")
                return _remembered(run, Submission(started.name, "submitted"))
        with contextlib.suppress(InterruptError), _interruptible():
            executor.withdraw(error)
        raise


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Turn the signals that would end this process into an InterruptError, on which submitit also ends sbatch."""
    received = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        raise InterruptError

    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    try:
        for number, handler in before.items():
            if handler in (signal.SIG_DFL, signal.default_int_handler):
                signal.signal(number, interrupt)
        yield
    except Exception:
        if not received:
            raise
        raise InterruptError("the submission was interrupted, so the run was not started") from None
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _spawn(run: Run, job: script.Job) -> Submission:
    """Start the script as a process in its own session, so that it outlives this command and its terminal."""
    allocation = ("SLURM_JOB", "SLURM_NODELIST", "SLURM_CLUSTER") if job.mode == "here" else ()
    dropped = [name for name in slurm.leaking_variables(()) if not name.startswith(allocation)]
    env = {name: value for name, value in os.environ.items() if name not in dropped}
    if job.mode == "local":  # a local run keeps the GPUs that this shell was given
        env |= {name: value for name, value in os.environ.items() if name == "CUDA_VISIBLE_DEVICES"}
    with (run.folder / "logs" / "process.out").open("a") as output:
        process = subprocess.Popen(
            ["bash", run.script],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    job_id = os.environ["SLURM_JOB_ID"] if job.mode == "here" else f"local-{process.pid}"
    submission = Submission(job_id, "process", socket.gethostname(), str(process.pid))
    while process.poll() is None and not run.is_running(submission):  # /proc shows its arguments a moment late
        time.sleep(0.01)
    return submission
