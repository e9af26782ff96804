"""A suspended job is neither hung nor cancelled."""

import shutil
import sys
import time
from pathlib import Path

import pytest

from tests.support.cluster import causes, until
from trainer.records import phase_log

# The real watchdog, with a backstop that fires after 4.5 s and not after half a minute. When the job has been
# suspended, the rank takes a moment to advance again, as one that waits for the others does.
RANK = f"""
import os, sys, time
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from trainer.core.attempt import Attempt
from trainer.runtime import hang
from trainer.runtime.monitor import Monitor
from trainer.runtime.phase_clock import PhaseClock
hang.ROLL_CALL_SECONDS = 0.5
monitor = Monitor(Attempt.from_environment())
monitor.timeout = 3
clock = PhaseClock()
clock.record(monitor.attempt.folder / "phases.jsonl")
monitor.on_suspension = clock.set_suspended
monitor.start()
with monitor.phase("train"):
    time.sleep(1)
    print("ready")
    while monitor.keep_going() and not os.path.exists("suspended"):
        time.sleep(0.1)
    time.sleep(1)
    monitor.should_stop()
clock.close()
print("margin", round(monitor.margin))
"""


def test_a_suspension_that_outlasts_the_watchdogs_patience(slurm, user):
    (user.folder / "rank.py").write_text(RANK)
    run = user.submit("cluster=gb200", "gpus=1", "retry.crashes=0", "--", sys.executable, "-S", "rank.py")
    slurm("scontrol", "suspend", run.said(1, "ready"))
    time.sleep(5)  # Slurm stops the processes after 2 s
    (user.folder / "suspended").touch()
    time.sleep(5)
    slurm("scontrol", "resume", run.job_id)
    assert causes(status := run.end()) == ["completed"]
    elapsed = int(slurm("sacct", "-nPDX", "-j", run.job_id, "-o", "ElapsedRaw"))
    assert 3600 * status["gpu_hours"] == pytest.approx(elapsed, abs=1.5)
    assert (
        2 < sum(next(phase_log.newest_first(f"{run.folder}/attempts/0001/phases.jsonl")).seconds.values()) < elapsed + 1
    )
    assert int(run.log(1).partition("margin ")[2].split()[0]) < 14  # it would be 17 if the pause counted


@pytest.mark.full
def test_a_suspension_does_not_use_up_the_budget(slurm, start):
    run = start("save", "gpus=1", f"max_gpu_hours={30 / 3600}")
    slurm("scontrol", "suspend", run.said(1, "ready"))
    time.sleep(30)
    slurm("scontrol", "resume", run.job_id)
    assert causes(run.end("failed")) == ["budget"] and (run.folder / "checkpoints/1").exists()
    assert 12 < int(slurm("sacct", "-nPDX", "-j", run.job_id, "-o", "ElapsedRaw")) <= 30


@pytest.mark.full
def test_the_script_may_see_its_own_job_suspended(slurm, user):
    """The wrapper suspends the job just as the script looks at it while the ranks run."""
    real, once = shutil.which("scontrol"), user.folder / "once"
    looks = f'[[ $2 == job && -e $RL_ATTEMPT_DIR/limits ]] && mkdir {once} 2>/dev/null && trap "" TSTP'
    user.on_path("scontrol", f'{looks} && {real} suspend "$3"; exec {real} "$@"')
    run = user.submit("cluster=gb200", "gpus=1", "--", "bash", "-c", "until [[ -e go ]]; do sleep 0.1; done")
    until(lambda: slurm.job(run.job_id)["JobState"] == "SUSPENDED")
    time.sleep(2)
    slurm("scontrol", "resume", run.job_id)
    time.sleep(1)
    assert "cause=" not in (run.folder / "attempts/0001/attempt").read_text()
    (user.folder / "go").touch()
    assert causes(run.end()) == ["completed"]
