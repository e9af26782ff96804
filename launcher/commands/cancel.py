"""Stops a run for good."""

import contextlib
import os
import signal
import time

from launcher import console, slurm
from launcher.runs import Run, status
from trainer.core.errors import UserError

PATIENCE_SECONDS = 45


def cancel(run: Run) -> None:
    """Returns once the run has stopped, so that it can be resumed at once."""
    now = status.look([run], accounting=False)[0]
    if now.ended and not now.live_jobs:
        console.say(f"{run.name} is not running: it has {'been ' * (now.state == 'cancelled')}{now.state}")
        return
    last = run.submissions()[-1]
    if last.kind == "process":
        if run.is_running(last) is None:
            raise UserError(f"{run.name}: runs on {last.host}, outside Slurm; cancel it there")
        run.append("cancelled", last.job_id)
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(last.pid), signal.SIGTERM)
    elif not now.live_jobs:
        raise UserError(f"{run.name}: Slurm does not answer; try again on a login node")
    told: set[str] = set()
    give_up = time.monotonic() + PATIENCE_SECONDS
    while (now.live_jobs or not now.ended) and time.monotonic() < give_up:
        # The script reads this file before it requeues; a successor that slips past is caught in the next round.
        for job_id in set(now.live_jobs) - told:
            run.append("cancelled", job_id)
            told.add(job_id)
        if now.live_jobs and slurm.ask("scancel", "--quiet", *now.live_jobs) is None:
            raise UserError(f"{run.name}: scancel refused job {' '.join(now.live_jobs)}; is the run yours?")
        time.sleep(1)
        now = status.look([run], accounting=False)[0]
    console.say(f"{run.name}: {now.state if now.ended else 'cancelled, and still stopping'}")
