"""`cancel`: stops a run, so that it is not retried."""

import contextlib
import os
import signal
import time

from launcher import console, slurm
from launcher.runs import Run, status
from trainer.core.errors import UserError

TIMEOUT_SECONDS = 45


def cancel_run(run: Run) -> None:
    """Cancel a run and wait until it has stopped, so that it can be resumed at once."""
    now = status.query([run], accounting=False)[0]
    if now.ended and not now.live_jobs:
        console.say(f"{run.name} is not running: it has {'been ' * (now.state == 'cancelled')}{now.state}")
        return
    last = run.submissions()[-1]
    if last.kind == "process":
        if run.is_running(last) is None:
            raise UserError(f"{run.name}: is running on {last.host}, outside Slurm; cancel it on that machine")
        run.append("cancelled", last.job_id)
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(last.pid), signal.SIGTERM)
    elif not now.live_jobs:
        raise UserError(f"{run.name}: Slurm does not respond; try again on a login node")
    recorded: set[str] = set()
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while (now.live_jobs or not now.ended) and time.monotonic() < deadline:
        # The batch script reads this file before it requeues. A successor that is queued anyway is cancelled on the
        # next pass.
        for job_id in set(now.live_jobs) - recorded:
            run.append("cancelled", job_id)
            recorded.add(job_id)
        if now.live_jobs and slurm.ask("scancel", "--quiet", *now.live_jobs) is None:
            raise UserError(f"{run.name}: scancel refused job {' '.join(now.live_jobs)}; check that the run is yours")
        time.sleep(1)
        now = status.query([run], accounting=False)[0]
    console.say(f"{run.name}: {now.state if now.ended else 'cancelled, and still stopping'}")
