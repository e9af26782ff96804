"""A run that is asked to stop, in whatever phase, loses no finished work and ends as the unbroken run does."""

import os
import signal
import subprocess
import sys
import time
import types

import psutil
import pytest

from tests.support import hooks, tiny
from tests.support.harness import Attempt, environment, rank, until, wrap
from tests.support.hooks import (
    at,
    count_work,
    signal_every_process,
    signal_rank_1,
    signal_self,
    stop_with_scores_outstanding,
    together,
)
from trainer.core.attempt import EXIT_STOPPED
from trainer.runtime.monitor import Monitor


def signal_after_two_tokens(job):
    from vllm.v1.engine.llm_engine import LLMEngine

    steps = []

    @wrap(LLMEngine, "step")
    def _(step, engine):
        steps.append(engine)
        if len(steps) == 2:
            signal_self(job)
        return step(engine)


def write_stop_file(job):
    """As the batch script does."""
    folder = job.monitor.attempt.folder
    assert (folder / "watches-stop").exists()
    (folder / "stop").touch()
    until(lambda: job.monitor.stop_requested)


def all_work(run, rank):
    return [item for attempt in run.attempts for item in attempt.recorded("work", rank)]


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.full), 2])
def test_a_stop_in_each_phase_loses_no_work_and_changes_nothing(new_run, unbroken, ranks):
    one_rank = signal_rank_1 if ranks > 1 else signal_self
    stops = [
        (stop_with_scores_outstanding(1), "step-000000+1"),
        (at("train", 1, one_rank), "step-000000+3"),  # between two updates
        (at("save", 2, signal_every_process), "step-000002"),  # the end of an epoch
        (at("evaluate", 3, signal_after_two_tokens), "step-000002+4"),
        (at("generate", 4, signal_after_two_tokens), "step-000003"),  # within the warm-up, and within an epoch
        (at("handover", 5, write_stop_file), "step-000004"),
    ]
    run = new_run()
    for hook, checkpoint in stops:
        attempt = run.go(ranks, hook=together(hook, count_work), ends=EXIT_STOPPED)
        assert run.checkpoints()[-1] == checkpoint
        assert len(run.checkpoints()) <= 2
        assert attempt.note("failure") == {}
    assert run.go(ranks, hook=count_work).note("stopped") == {"cause": "completed"}

    run.assert_equals(unbroken(ranks))
    assert [row["step"] for row in run.metrics()] == list(range(7))
    for number in range(ranks):
        work = all_work(run, number)
        assert len(work) == len(set(work)) == 6 + 2 * 6 + 3  # rounds, updates and evaluations, each once


def signal_workers_then_go_on(job):
    workers = psutil.Process().children()
    assert workers
    for worker in workers:
        worker.send_signal(signal.SIGTERM)
        worker.send_signal(signal.SIGUSR2)
    outcome = job.resources.pools.rewards[""].submit(
        {"data_source": "", "solution_str": "1", "ground_truth": "", "extra_info": {}}, 0
    )
    return outcome.result().reward, workers == psutil.Process().children()


def test_reward_workers_outlive_a_signal_to_every_process(new_run):
    assert new_run().go(body=signal_workers_then_go_on).results() == [(1.0, True)]


def test_a_stop_during_start_up_ends_the_attempt_at_once(new_run, tmp_path):
    reward = f"import pathlib, time\npathlib.Path({str(tmp_path / 'importing')!r}).touch()\ntime.sleep(3600)\n"
    run = new_run({"reward": tiny.make_reward(tmp_path / "slow.py", reward)})
    folder = run.write()
    command = [sys.executable, "-m", "trainer", folder / "config.yaml"]
    with subprocess.Popen(command, env=environment(RL_ATTEMPT_DIR=str(folder), RL_CPUS="1")) as process:
        try:
            until((tmp_path / "importing").exists)
            (worker,) = psutil.Process(process.pid).children()
            process.terminate()
            assert process.wait(60) == EXIT_STOPPED
        finally:
            process.kill()
    assert Attempt(folder, []).note("failure") == {}
    assert run.checkpoints() == []
    assert until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def stop_while_the_engine_starts():
    from vllm import LLM

    @wrap(LLM, "__init__")
    def _(*arguments, **options):
        if rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(3600)


def test_a_stop_of_one_rank_during_start_up_reaches_the_others(new_run):
    attempt = new_run().go(2, hook=stop_while_the_engine_starts, ends=EXIT_STOPPED)
    assert attempt.note("failure") == {}


def test_a_stop_before_the_export_leaves_only_the_export_to_do(new_run, unbroken):
    run = new_run()
    run.go(hook=at("export", 6, hooks.signal_and_linger), ends=EXIT_STOPPED)
    assert not (run.dir / "hf").exists()
    assert run.go(hook=count_work).recorded("work") == []
    run.assert_equals(unbroken(1))


def shorten_the_limit(job):
    if rank() == 0:
        job.monitor.attempt.note("limits", end_time=int(time.time()) + 4)
    until(lambda: job.monitor.stop_requested)


def test_all_ranks_save_and_stop_before_the_time_limit(new_run):
    run = new_run()
    attempt = run.go(2, hook=at("train", 2, shorten_the_limit), ends=EXIT_STOPPED)
    assert attempt.note("stopped") == {"cause": "time_limit"}
    assert run.checkpoints() == ["step-000001+3"]


def test_a_long_wait_for_the_generators_does_not_bring_the_stop_forward(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monitor = Monitor(types.SimpleNamespace(ranks=1))
    for phase, seconds in ((monitor.phase("train"), 10), (monitor.waiting("evaluate"), 1800)):
        with phase:
            now[0] += seconds
    monitor.should_stop()
    assert monitor.margin == 1.5 * 10 + 5
