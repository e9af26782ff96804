"""The phase log of the real loop, and what the account makes of it."""

import signal
import subprocess
import sys
import time

import pytest

from launcher.runs import Run, account
from launcher.runs.attempts import AttemptStatus
from launcher.runs.status import Status
from tests.support.harness import ROOT, until
from tests.support.scripted import ScriptedRun, one_rank, watch_phases
from trainer.records import metrics, phase_log
from trainer.runtime.phase_clock import PhaseClock

__all__ = ["one_rank"]

IN_A_LONG_PHASE = """
import pathlib, sys, time
from trainer.runtime.phase_clock import PhaseClock
clock = PhaseClock()
clock.record(pathlib.Path(sys.argv[1]))
with clock.working(), clock.observe("generate"):
    time.sleep(100)
"""


def test_every_phase_belongs_to_a_part():
    assert {*metrics.PHASES, "export"} <= account.PART_OF_PHASE.keys()
    assert set(account.PART_OF_PHASE.values()) <= account.PARTS.keys()


def test_the_time_of_an_unfinished_phase_survives_a_kill(tmp_path):
    def generated():
        return next((each.seconds.get("generate", 0) for each in phase_log.newest_first(str(tmp_path / "log"))), 0)

    with subprocess.Popen([sys.executable, "-c", IN_A_LONG_PHASE, tmp_path / "log"], cwd=ROOT) as process:
        try:
            until(lambda: generated() > 0.2, 30)
        finally:
            process.send_signal(signal.SIGKILL)
    last = next(phase_log.newest_first(str(tmp_path / "log")))
    assert not last.ended and sum(last.seconds.values()) == pytest.approx(last.unix - last.began, abs=0.1)


@pytest.mark.parametrize(("stopped_in", "lost"), [("generate", 1000), ("train", 0)])
def test_a_stop_loses_the_round_that_it_abandons_but_not_the_update_that_it_saves(
    tmp_path, monkeypatch, stopped_in, lost
):
    run, skipped = ScriptedRun(tmp_path / "run", {"checkpoint.every_minutes": 0}), [0]
    for name, real in {"time": time.time, "monotonic": time.monotonic}.items():
        monkeypatch.setattr(time, name, lambda real=real: real() + skipped[0])

    def take_time(phase):
        skipped[0] += {"generate": 1000, "train": 100}.get(phase, 0)
        trainer.monitor.stop_requested |= (phase, trainer.state.step) == (stopped_in, 1)

    (folder := run.dir / "attempts/0001").mkdir(parents=True)
    start, clock, trainer = time.time(), PhaseClock(), run.trainer()
    clock.record(folder / phase_log.OF_TRAINERS)
    trainer.monitor.phase_observers.append(clock.observe)
    watch_phases(trainer, take_time)
    with clock.working(trainer.position):
        assert not run.attempt(trainer)
    clock.close()
    (run.dir / "saved").rename(folder / "saved")

    end = time.time()
    shown = AttemptStatus(1, "7", "n", start, end, "preempted", None, 1, 0, "", None, None, [], 1, None, start, end)
    spent = account.of_run(Run(run.dir), Status("run", "", "", gpu_hours=(end - start) / 3600, attempts=[shown]))
    expected = dict.fromkeys(spent, 0) | {"generation": 2000 - lost, "training": 200 if lost else 300, "lost": lost}
    assert {part: 3600 * hours for part, hours in spent.items()} == pytest.approx(expected, abs=40)
