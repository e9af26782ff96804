"""Faults and observers that several test files put into a rank."""

import contextlib
import functools
import os
import signal
import time

import psutil

from tests.support.harness import rank, record, until, wrap


def together(*hooks):
    return functools.partial(_each, hooks)


def _each(hooks):
    for hook in hooks:
        hook()


def at(phase, step, action, nth=1):
    """A hook that calls `action(session)` on entering `phase` for the `nth` time in `step`."""
    return functools.partial(_at, phase, step, action, nth)


def _at(phase, step, action, nth):
    from trainer import loop
    from trainer.runtime.monitor import Monitor

    sessions, seen = [], []

    @wrap(loop, "train")
    def _(train, session):
        sessions.append(session)
        return train(session)

    @wrap(Monitor, "phase")
    @contextlib.contextmanager
    def _(original, monitor, name, **options):
        with original(monitor, name, **options):
            state = sessions[0].state
            finished = name in ("save", "export") and not state.stage
            if (name, state.step + (not finished)) == (phase, step):
                seen.append(name)
                if len(seen) == nth:
                    action(sessions[0])
            yield


def signal_self(session):
    os.kill(os.getpid(), signal.SIGTERM)
    until(lambda: session.monitor.stop_requested)


def signal_rank_1(session):
    """The others hear of it only from rank 1."""
    if rank() == 1:
        os.kill(os.getpid(), signal.SIGUSR2)
    until(lambda: session.monitor.stop_requested)


def signal_every_process(session):
    """As Slurm does."""
    workers = psutil.Process().children(recursive=True)
    for worker in workers:
        worker.send_signal(signal.SIGTERM)
    signal_self(session)
    record("workers", [worker.pid for worker in workers])


def die(session):
    """Killed without warning, once the last checkpoint is whole."""
    session.saver.wait()
    os.kill(os.getpid(), signal.SIGKILL)


def count_work():
    """Records each finished generation round and each update as `work`."""
    from trainer.learner import Learner
    from trainer.rollout.runner import Answers

    @wrap(Answers, "generate")
    def _(generate, answers, *arguments):
        generate(answers, *arguments)
        record("work", answers.label)

    @wrap(Learner, "update")
    def _(update, learner, samples, version, lr):
        sums = update(learner, samples, version, lr)
        record("work", ("update", version + 1, samples[0].id))
        return sums


def signal_and_linger(session):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(3600)
