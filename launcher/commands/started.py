"""What `submit`, `resume` and `eval` do once a run has started: they name it, and may wait for it."""

import json
import sys

from launcher import console
from launcher.commands.starting import Started
from launcher.runs import Run


def announce(started: Started, here: bool, wait: bool, follow: bool, as_json: bool) -> None:
    """Print what was started. If asked to, wait for the run and exit with its result."""
    run = started.run
    if as_json:
        print(json.dumps({"run": run.name, "run_dir": str(run.folder), "job_id": started.job_id}), flush=True)
    write = console.say if as_json else lambda line: print(console.plain(line), flush=True)
    if not as_json:
        write(started.summary)
    if not (wait or follow or here):
        return
    from launcher.commands.logs import wait_for_run

    try:
        ended = wait_for_run(run, started.attempt, write if follow or not wait else None)
    except KeyboardInterrupt:
        _interrupted(run)
    else:
        sys.exit(not ended.passed)


def _interrupted(run: Run) -> None:
    from launcher.commands.cancel import cancel_run

    if any(last.kind == "process" for last in run.submissions()[-1:]):
        cancel_run(run)
    else:
        console.say(f"\nthe run continues; to stop it, run `python -m launcher cancel {run.name}`")
    sys.exit(130)
