"""`status`: prints one run in detail, or a line for each run."""

import json

from launcher import console
from launcher.commands import display
from launcher.runs import registry
from launcher.runs.status import query, with_diagnosis, with_gates, with_usage

DIAGNOSED_RUNS = 10  # the list of all runs diagnoses this many of the newest, and those that are running


def print_status(run: str | None, as_json: bool) -> None:
    runs = [registry.find(run)] if run is not None else registry.readable()
    statuses = query(runs)
    if run is not None:
        with_usage(runs[0], with_gates(runs[0], statuses[0]))
    for age, (each, now) in enumerate(reversed(list(zip(runs, statuses, strict=True)))):
        if age < DIAGNOSED_RUNS or now.state == "running":
            with_diagnosis(each, now)
    for notice in (notice for one in statuses for notice in one.notices):
        console.notice(notice)
    if statuses and statuses[0].source:
        console.notice(f"sacct is off or slow, so this status comes from {statuses[0].source}")
    if as_json and run is not None:
        print(json.dumps(statuses[0], default=vars, indent=1))
    elif as_json:  # one run per line
        print("[" + ",\n ".join(json.dumps(one, default=vars) for one in statuses) + "]")
    elif run is not None:
        display.details(statuses[0])
    elif statuses:
        display.overview(statuses)
    else:
        console.say("no runs yet; start one with `python -m launcher submit`")
