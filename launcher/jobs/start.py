"""Starts a run's batch script, as a Slurm job or as a process."""

import os
import socket
import subprocess
import time

from launcher import slurm
from launcher.jobs import script
from launcher.runs import Run, Submission, registry


def job(run: Run, job: script.Job, text: str) -> Submission:
    """Start the batch script `text`, which the run directory already holds, and record the job there."""
    if job.mode == "batch":
        from launcher.jobs.executor import ScriptExecutor

        submission = Submission(ScriptExecutor(run.folder / "logs").send(job, text).job_id, "submitted")
    else:
        submission = _spawn(run, job)
    run.add(submission)
    registry.remember(run)
    return submission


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
