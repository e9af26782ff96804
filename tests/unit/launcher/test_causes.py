"""The batch script, `status` and the trainer use the same names for the causes for which an attempt ends."""

import re

from launcher.config import paths
from launcher.config.settings import Retry
from launcher.runs import status
from trainer.core.errors import FatalError

# The trainer's watchdog writes this one, and no exception class carries it.
HANG = "hang"


def causes_of(error):
    return {error.cause}.union(
        *(causes_of(child) for child in error.__subclasses__() if child.__module__ == error.__module__)
    )


def test_the_cause_names_agree():
    folder = paths.shipped("templates")
    shell = "\n".join(re.sub(r"(?m)(^|\s)# .*", "", path.read_text()) for path in sorted(folder.glob("*.sh")))
    written = set(re.findall(r"(?:cause=|\bwarn )([a-z_]+)\b", shell))
    compared = re.findall(r"cause\)? (?:==|!=|=~) (?:\^\()?([a-z_|]+)", shell)
    budgets = dict(re.findall(r"(?m)^ *([a-z_| ]+)\) kind=(\w+) ;;", shell))
    retried = {cause for causes in budgets for cause in causes.split(" | ")}
    fatal = causes_of(FatalError)
    known = retried | fatal | {"completed", "cancelled", "out_of_memory"}

    # The script retries no error that the trainer calls fatal, and has a decision for each cause that it writes.
    assert set(budgets.values()) == set(Retry.model_fields)
    assert "user_error" in fatal & written and not fatal & retried
    assert written <= known and retried - written == {HANG}
    assert compared and {cause for causes in compared for cause in causes.split("|")} <= written | {HANG}

    # `status` knows only causes that the script writes too, and translates Slurm's states as the script does.
    translated = dict(re.findall(r"(?m)^ *([A-Z_]+)\*[^)\n]*\) rl_cause=(\w+)", shell))
    assert translated | {"OUT_OF_MEMORY": "out_of_memory"} == status.CAUSES
    assert {*status.CAUSES.values(), *status.UNCERTAIN_CAUSES, *status.NOT_FAILURES} <= written

    # The report has a colour for every cause but a cancellation.
    assert known - set(re.findall(r"\.([a-z_]+)(?=,| \{)", (folder / "report.html.j2").read_text())) == {"cancelled"}
