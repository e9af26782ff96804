"""The batch script, `status` and the trainer use the same names for the causes for which an attempt ends."""

import re
import subprocess

import pytest

from launcher import slurm
from launcher.config import paths
from launcher.config.settings import Retry
from launcher.runs import attempts
from trainer.core.errors import FatalError

# The trainer writes these, and the script retries them.
FROM_THE_TRAINER = {"hang", "reward_outage"}


def causes_of(error):
    return {error.cause}.union(
        *(causes_of(child) for child in error.__subclasses__() if child.__module__ == error.__module__)
    )


def test_the_script_and_the_launcher_know_an_outage_by_the_same_words():
    parts = re.findall(r"(?m)^rl_outage\+?='(.*)'$", (paths.shipped("templates") / "causes.sh").read_text())
    assert "".join(parts) == slurm.OUTAGE.pattern


@pytest.mark.parametrize(
    ("first_line", "missed"),
    [
        ("", True),
        ("srun: error: Task launch for StepId=1.0 failed on node n1: Communication connection failure", False),
    ],
)
def test_a_node_that_does_not_answer_is_not_taken_for_the_controller(tmp_path, first_line, missed):
    (tmp_path / "log").write_text(f"{first_line}\nsrun: error: Communication connection failure\n")
    script = 'source "$0"; rl_log=log rl_attempt=.; missed_controller'
    ended = subprocess.run(["bash", "-c", script, paths.shipped("templates") / "causes.sh"], cwd=tmp_path)
    assert ended.returncode == (0 if missed else 1)


def test_the_cause_names_agree():
    folder = paths.shipped("templates")
    shell = "\n".join(re.sub(r"(?m)(^|\s)# .*", "", path.read_text()) for path in sorted(folder.glob("*.sh")))
    written = set(re.findall(r"(?:cause=|\bwarn |write_failure )([a-z_]+)\b", shell))
    compared = re.findall(r"cause\)? (?:==|!=|=~) (?:\^\()?([a-z_|]+)", shell)
    budgets = dict(re.findall(r"(?m)^ *([a-z_| ]+)\) kind=(\w+) ;;", shell))
    retried = {cause for causes in budgets for cause in causes.split(" | ")}
    fatal = causes_of(FatalError) - FROM_THE_TRAINER
    known = retried | fatal | {"completed", "cancelled", "out_of_memory", "budget"}

    # The script retries no error that the trainer calls fatal, and has a decision for each cause that it writes.
    assert set(budgets.values()) == set(Retry.model_fields)
    assert "user_error" in fatal & written and not fatal & retried
    assert written <= known and retried - written == FROM_THE_TRAINER
    assert compared and {cause for causes in compared for cause in causes.split("|")} <= written | FROM_THE_TRAINER

    # `status` knows only causes that the script writes too, and translates Slurm's states as the script does.
    translated = dict(re.findall(r"(?m)^ *([A-Z_]+)\*[^)\n]*\) rl_cause=(\w+)", shell))
    assert translated | {"OUT_OF_MEMORY": "out_of_memory"} == attempts.CAUSES
    assert {*attempts.CAUSES.values(), *attempts.UNCERTAIN_CAUSES, *attempts.NOT_FAILURES} <= written

    # The report has a colour for every cause but a cancellation.
    assert known - set(re.findall(r"\.([a-z_]+)(?=,| \{)", (folder / "report.html.j2").read_text())) == {"cancelled"}
