"""Faults and observers that tests put into a rank.

A hook is a function without arguments that runs in the rank before anything is built. Most only register an action
with `when_built`, which then watches the rank's phases or puts a stand-in in front of one of its parts.
"""

import contextlib
import functools
import os
import signal
import time
from concurrent.futures import Future
from dataclasses import replace

import psutil

from tests.support.harness import rank, record, until, when_built


class Around:
    """Stands in for a part of the trainer. Each named method is replaced, and is given the original one first."""

    def __init__(self, part, **methods):
        self._part = part
        vars(self).update({name: functools.partial(each, getattr(part, name)) for name, each in methods.items()})

    def __getattr__(self, name):
        return getattr(self._part, name)


def around_learner(job, **methods):
    if job.trains:
        job.learner = job.worker.learner = job.placement.learner = Around(job.learner, **methods)


def around_engine(job, **methods):
    if job.host:
        job.host.engine = Around(job.host.engine, **methods)


def change_runner(job, change):
    """Replace the rank's `RolloutRunner` by `change(runner)`."""
    if job.host:
        job.host.collector = replace(job.host.collector, runner=change(job.host.collector.runner))


def together(*hooks):
    return functools.partial(_each, hooks)


def _each(hooks):
    for hook in hooks:
        hook()


def at(phase, step, action, nth=1):
    """Return a hook that calls `action(job)` on entering `phase` for the `nth` time in `step`."""
    return functools.partial(when_built, functools.partial(_at, phase, step, action, nth))


def _at(phase, step, action, nth, job):
    entered, commanded = [], [None]

    def command(receive):
        given = receive()
        commanded[0] = getattr(given, "step", None)
        return given

    def current_step(name):
        if not job.trains:
            return commanded[0]
        finished = name in ("save", "export") and not job.worker.state.stage
        return job.worker.state.step + (not finished)

    @contextlib.contextmanager
    def observe(name):
        if (name, current_step(name)) == (phase, step):
            entered.append(name)
            if len(entered) == nth:
                action(job)
        yield

    if not job.trains:
        job.worker.channel = Around(job.worker.channel, command=command)
    job.monitor.phase_observers.append(observe)


def signal_self(job):
    os.kill(os.getpid(), signal.SIGTERM)
    until(lambda: job.monitor.stop_requested)


def signal_rank_1(job):
    """The others hear of it only from rank 1."""
    if rank() == 1:
        os.kill(os.getpid(), signal.SIGUSR2)
    until(lambda: job.monitor.stop_requested)


def signal_every_process(job):
    """As Slurm does."""
    workers = psutil.Process().children(recursive=True)
    for worker in workers:
        with contextlib.suppress(psutil.NoSuchProcess):  # an episode's process may have ended
            worker.send_signal(signal.SIGTERM)
    signal_self(job)
    record("workers", [worker.pid for worker in workers])


def signal_and_linger(job):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(3600)


def stop_with_scores_outstanding(step, nth=1):
    """Return a hook under which the rewards of a step's `nth` round never arrive, and every process is signalled."""
    return together(_gate, at("generate", step, _withhold_scores, nth), at("score", step, signal_every_process, nth))


_withholding = []


def _withhold_scores(job):
    _withholding.append(True)


def _gate():
    def gated(runner):
        return replace(runner, scorer=lambda call: Future() if _withholding else runner.scorer(call))

    when_built(lambda job: change_runner(job, gated))


def die(job):
    """Be killed without warning, once the last checkpoint is complete."""
    job.worker.checkpoints.wait()
    os.kill(os.getpid(), signal.SIGKILL)


def count_work():
    """Record each finished round of generation and each update as `work`."""

    @when_built
    def _(job):
        def generate(original, engine, episodes, *arguments, **options):
            steps = original(engine, episodes, *arguments, **options)
            record("work", ("generate", episodes[0].seed("sample")))
            return steps

        def update(original, samples, lr):
            sums = original(samples, lr)
            record("work", ("update", job.worker.state.step + 1, samples[0].id))
            return sums

        change_runner(job, lambda runner: Around(runner, generate=generate))
        around_learner(job, update=update)


def record_samples():
    """Record the samples of each update as `samples`."""

    @when_built
    def _(job):
        def update(original, samples, lr):
            record("samples", samples)
            return original(samples, lr)

        around_learner(job, update=update)


def stop_in_turn(turn, phase="generate", step=2):
    """Return a hook that signals every process once an episode asks for this turn, counted from 0."""
    return together(at(phase, step, _arm), functools.partial(when_built, functools.partial(_stop_in_turn, turn)))


_armed = []


def _arm(job):
    _armed.append(True)


def _stop_in_turn(turn, job):
    def add(original, requests):
        if _armed and any(request.id >> 32 == turn for request in requests):
            _armed.clear()
            signal_every_process(job)
        original(requests)

    around_engine(job, add=add)
