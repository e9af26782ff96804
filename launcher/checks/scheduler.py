"""Asks Slurm whether it would run a batch script, without queueing it."""

import re

from launcher import console, slurm
from launcher.jobs import script
from trainer.core.errors import UserError

NEVER_STARTS = {"BadConstraints", "PartitionConfig", "PartitionNodeLimit", "PartitionTimeLimit"}
# `sbatch --test-only` gives the controller's refusals with this prefix. The rest are sbatch's own, about an option.
REFUSED = re.compile(r"allocation failure|[Uu]nrecognized option|option .*(ambiguous|argument)|Invalid .*--")
# It also says this while nodes are down, when a real job would just wait.
PERHAPS_LATER = re.compile(r"not available|busy|temporarily")


def check_dry_run(job: script.Job, text: str) -> None:
    """Raise a UserError if Slurm would refuse the script. Where there is no Slurm to ask, nothing is checked."""
    if job.mode != "batch" or not slurm.installed():
        return
    try:
        _sbatch(job, text, "--test-only")
    except slurm.OutageError as error:
        console.notice(f"{slurm.away(error)}, so the job's partition, account and size were not checked")
    except slurm.CommandError as error:
        if PERHAPS_LATER.search(str(error)):
            console.notice(f"Slurm could not run {job.layout} now ({error}); nodes are down, or none is large enough")
        elif REFUSED.search(str(error)):
            raise _refusal(job, str(error)) from None


def check_it_would_run(job: script.Job, text: str) -> None:
    """Raise a UserError if Slurm would refuse the script, or keep it waiting for ever.

    To tell that from nodes that are down for a while, an empty job is submitted and then cancelled.
    """
    try:
        try:
            _sbatch(job, text, "--test-only")
            return
        except slurm.OutageError:
            raise
        except slurm.CommandError:
            job_id = _sbatch(job, text, "--parsable").strip().rpartition("\n")[2].partition(";")[0]
    except slurm.OutageError as error:
        raise slurm.OutageError(f"{slurm.away(error)}; try again when it is back") from None
    except slurm.CommandError as error:
        raise _refusal(job, str(error) or "sbatch failed") from None
    reasons = {row.reason for row in slurm.queue(f"--jobs={job_id}") or []} & NEVER_STARTS
    if slurm.ask("scancel", "--quiet", job_id) is None:
        console.notice(f"job {job_id} was queued as a check, and could not be removed; run `scancel {job_id}`")
    if reasons:
        raise _refusal(job, f"it would wait for ever, with the reason {reasons.pop()}")


def _sbatch(job: script.Job, text: str, option: str) -> str:
    """Run sbatch on an empty script that has the directives of `text`."""
    empty = "#!/bin/sh\n" + "".join(re.findall(r"^#SBATCH.*\n", text, re.MULTILINE)) + "true\n"
    options = (option, "--job-name=slurm-rl-probe", "--chdir=/", "--output=/dev/null")
    return slurm.call(*slurm.sbatch(script.directives(job)), *options, text=empty)


def _refusal(job: script.Job, reason: str) -> UserError:
    return UserError(
        f"cluster={job.cluster.name}: Slurm would not run {job.layout} ({reason}); "
        "change gpus, time or the profile's keys, such as cluster.partition and cluster.account"
    )
