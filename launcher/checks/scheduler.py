"""Asks Slurm whether and when it would run a batch script, without queueing it."""

import contextlib
import datetime
import os
import re
import tempfile
import time
from collections.abc import Iterator

from launcher import console, slurm
from launcher.config import duration
from launcher.jobs import script, shell_variables
from launcher.runs import Run
from trainer.core.errors import UserError

NEVER_STARTS = {"BadConstraints", "PartitionConfig", "PartitionNodeLimit", "PartitionTimeLimit"}
# sbatch is installed, but this machine belongs to no cluster.
NO_SLURM = re.compile(r"^$|Could not establish a configuration source|Unable to process configuration file")
# `sbatch --test-only` also says this while nodes are down, when a real job would just wait.
PERHAPS_LATER = re.compile(r"allocation failure: Re.*(not available|busy)|temporarily (unavailable|disabled|unable)")
OVER_PARTITION_LIMIT = "Requested partition configuration not available"
EXPECTED_START = re.compile(r"Job \d+ to start at (\S+).* in partition (\S+)")
SOON_SECONDS = 30


def check_dry_run(job: script.Job, text: str, ahead: Run | None = None) -> str:
    """Raise a UserError if Slurm or the site's rules would refuse the script, and return when it would start.

    That is empty if Slurm does not say. Where there is no Slurm to ask, nothing is checked. `ahead` is the run
    that the job would wait for, of which Slurm's estimate knows nothing.
    """
    if job.mode != "batch":
        return ""
    shell_variables.notice_unused(script.directives(job))
    if not slurm.installed():
        return ""
    try:
        said = _test(job, text)
    except slurm.OutageError as error:
        console.notice(f"{slurm.away(error)}, so the job's partition, account and size were not checked")
    except slurm.CommandError as error:
        if OVER_PARTITION_LIMIT in str(error):
            console.notice(f"Slurm could not run {job.layout} now ({error}); check the partition's state and limits")
        elif PERHAPS_LATER.search(str(error)):
            console.notice(f"Slurm could not run {job.layout} now ({error}); nodes are down, or none is large enough")
        elif not NO_SLURM.search(str(error)):
            raise _refusal(job, str(error)) from None
    else:
        for line in said.splitlines():
            if line.strip() and not EXPECTED_START.search(line):
                console.notice(line)  # a site's filter may warn, or say what it has changed
        if (match := EXPECTED_START.search(said)) and _within_time_limit(job, match[2]):
            when = f"after {ahead.name} has completed" if ahead else _when(match[1])
            return f"{when}, in partition {match[2]}"
    return ""


def say_start(start: str) -> None:
    """Print the result of `check_dry_run`."""
    if start:
        console.say(f"Slurm accepts the job, and expects it to start {start}")


def check_it_would_run(job: script.Job, text: str) -> None:
    """Raise a UserError if Slurm would refuse the script, or keep it waiting for ever.

    To tell that from nodes that are down for a while, an empty job is submitted and then cancelled.
    """
    try:
        try:
            _test(job, text)
            return
        except slurm.OutageError:
            raise
        except slurm.CommandError:
            job_id = _queue_probe(job, text)
    except slurm.OutageError as error:
        raise slurm.OutageError(f"{slurm.away(error)}; try again when it is back") from None
    except slurm.CommandError as error:
        raise _refusal(job, str(error) or "sbatch failed") from None
    cluster = job.cluster.slurm_cluster
    reasons = {row.reason for row in slurm.queue(f"--jobs={job_id}", cluster=cluster) or []} & NEVER_STARTS
    if slurm.ask("scancel", "--quiet", job_id, cluster=cluster) is None:
        console.notice(f"job {job_id} was queued as a check, and could not be removed; run `scancel {job_id}`")
    if reasons:
        raise _refusal(job, f"it would wait for ever, with the reason {reasons.pop()}")


@contextlib.contextmanager
def _empty_script(text: str) -> Iterator[str]:
    """Yield the path of a script with only the directives of `text`. A site's wrapper of sbatch may need a file."""
    with tempfile.NamedTemporaryFile(prefix="slurm-rl-probe-", suffix=".sbatch") as file:
        file.write(os.fsencode("#!/bin/sh\n" + "".join(re.findall(r"^#SBATCH.*\n", text, re.MULTILINE)) + "true\n"))
        file.flush()
        yield file.name


def _test(job: script.Job, text: str) -> str:
    """Return all that `sbatch --test-only` prints. The job keeps its name and folder, for the site's rules."""
    with _empty_script(text) as path:
        done = slurm.run(*slurm.sbatch(script.directives(job)), "--test-only", path)
    said = (done.stdout + done.stderr).decode(errors="replace")
    if done.returncode:
        raise slurm.failure(said)
    return said


def _queue_probe(job: script.Job, text: str) -> str:
    options = ("--parsable", "--job-name=slurm-rl-probe", "--chdir=/", "--output=/dev/null")
    with _empty_script(text) as path:
        printed = slurm.call(*slurm.sbatch(script.directives(job)), *options, path)
    return printed.strip().rpartition("\n")[2].partition(";")[0]


def _within_time_limit(job: script.Job, partition: str) -> bool:
    """Return whether the partition allows the job's time, and print a notice if not. `--test-only` may not check it."""
    if not job.time:
        return True
    record = slurm.ask("scontrol", "show", "partition", partition, cluster=job.cluster.slurm_cluster) or ""
    limit = re.search(r"\bMaxTime=(\d\S*)", record)
    if not limit or (duration.seconds(job.time) or 0) <= (most := duration.seconds(limit[1]) or 0):
        return True
    console.notice(
        f"time={job.time}: the partition {partition} allows at most {duration.readable(most)}, so the job would wait "
        "for ever unless its QOS lifts that limit; lower time"
    )
    return False


def _when(printed: str) -> str:
    """Return the words that complete "the job would start", for a time that sbatch has printed."""
    try:
        start = int(printed) if printed.isdecimal() else datetime.datetime.fromisoformat(printed).timestamp()
    except ValueError:  # a site's wrapper may set a format of its own
        return f"at {printed}"
    wait, at = start - time.time(), time.strftime("%Y-%m-%d %H:%M", time.localtime(start))
    return "at once" if wait < SOON_SECONDS else f"in {duration.readable(wait)} ({at})"


def _refusal(job: script.Job, reason: str) -> UserError:
    return UserError(
        f"cluster={job.cluster.name}: Slurm would not run {job.layout} ({reason}); "
        "change gpus, time or the profile's keys, such as cluster.partition and cluster.account"
    )
