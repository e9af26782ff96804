"""Starts ranks without a launcher.

Importing the engines takes far longer than a tiny run, so ranks are forked from a server that has imported them once.
A `hook` runs in each rank before the trainer does: that is where tests inject faults and observe.
"""

import contextlib
import copy
import functools
import json
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import random
import shutil
import socket
import sys
import time
from pathlib import Path
from unittest import mock

from trainer.core import files

ROOT = Path(__file__).parents[2]
TIMEOUT = 120
SPEEDS = ("train", "step", "tokens_per_second_per_gpu", "mfu", "train_mfu")


def environment(**extra):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("RL_")}
    return inherited | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""} | extra


@functools.cache
def fork_server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.preload"])
    with mock.patch.dict(os.environ, environment(), clear=True):
        multiprocessing.forkserver.ensure_running()
    return context


def free_port():
    """Below the range from which the kernel gives ports to other sockets meanwhile."""
    while True:
        port = random.SystemRandom().randrange(10000, 20000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def until(condition, timeout=TIMEOUT):
    give_up = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < give_up, f"gave up waiting for {condition}"
        time.sleep(0.02)
    return value


def merged(base, changes):
    """`base` with the values of dotted keys replaced."""
    base = copy.deepcopy(base)
    for key, value in changes.items():
        *sections, leaf = key.split(".")
        functools.reduce(lambda section, name: section.setdefault(name, {}), sections, base)[leaf] = copy.deepcopy(
            value
        )
    return base


class Job:
    """What a hook or a body sees of the rank in which it runs."""

    def __init__(self, resources, worker):
        self.resources, self.worker, self.trains = resources, worker, hasattr(worker, "learner")
        self.config, self.monitor, self.world = resources.config, resources.monitor, resources.world
        self.base, self.device = resources.base, resources.device
        if self.trains:
            self.placement, self.learner, self.policy = worker.placement, worker.learner, worker.learner.policy
        host = worker.placement if self.trains else worker
        self.host = host if hasattr(host, "engine") else None  # the placement or server that has this rank's engine

    @contextlib.contextmanager
    def generating(self):
        """Sync the weights and yield the engine, and afterwards give the device back to the trainer."""
        yield self.placement.acquire_engine()
        self.placement.to_trainer()


_when_built = []


def when_built(action):
    """In a rank: have `action(job)` called once the rank is built, before it starts to work."""
    _when_built.append(action)


def _rank(config, variables, log, hook, body, program):
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    for key, value in variables.items():
        os.environ.pop(key, None) if value is None else os.environ.update({key: value})
    from trainer.__main__ import main

    def work(resources, worker):
        job = Job(resources, worker)
        for action in _when_built:
            action(job)
        record("result", body(job)) if body else worker.run()

    if hook:
        hook()
    sys.argv = ["trainer", str(config)]
    _run_program(program) if program else main(work)


def _run_program(program):
    from trainer.core import attempt
    from trainer.runtime import failures
    from trainer.runtime.monitor import Monitor

    monitor, code = Monitor(attempt.Attempt.from_environment()), 0
    try:
        program(monitor)
    except Exception as error:
        code = failures.report(error, monitor)
    sys.stdout.flush()
    os._exit(code)


def rank():
    return int(os.environ["RANK"])


def record(name, value):
    """In a rank: add a value to what `Attempt.recorded(name)` returns."""
    with (Path(os.environ["RL_ATTEMPT_DIR"]) / f"{name}-{rank()}.pickle").open("ab") as stream:
        pickle.dump(value, stream)


def wrap(owner, name):
    """In a rank: the decorated function replaces a library's `owner.name`, and gets the original first."""

    def install(replacement):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))

    return install


class Attempt:
    def __init__(self, folder, processes):
        self.folder, self.processes = folder, processes

    def finish(self, timeout=TIMEOUT, fail_fast=False):
        """Wait for every rank, or with `fail_fast` for the first that fails, and return their exit codes."""

        def over():
            codes = [process.exitcode for process in self.processes]
            return None not in codes or (fail_fast and any(codes))

        try:
            until(over, timeout)
        finally:
            self.kill()
            print(self.log)  # pytest shows it if the test fails
        return [process.exitcode for process in self.processes]

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()

    @property
    def log(self):
        return files.read_text(self.folder / "log")

    @property
    def notices(self):
        return files.read_text(self.folder / "notices")

    def note(self, name):
        return files.read_note(self.folder / name)

    def recorded(self, name, rank=0):
        values = []
        with contextlib.suppress(EOFError, FileNotFoundError), (self.folder / f"{name}-{rank}.pickle").open("rb") as f:
            while True:
                values.append(pickle.load(f))
        return values

    def results(self):
        """What `body` returned on each rank."""
        return [self.recorded("result", rank)[0] for rank in range(len(self.processes))]


class Run:
    """A run directory, and the attempts at it."""

    def __init__(self, folder, settings):
        self.folder = folder
        self.settings = settings | {"runs_dir": str(folder), "name": "run"}
        self.dir = folder / "run"
        self.attempts = []

    def write(self, changes=None):
        """The next attempt's folder, with its settings in `config.yaml`."""
        folder = self.folder / f"attempt-{len(self.attempts) + 1}"
        folder.mkdir(parents=True)
        (folder / "config.yaml").write_text(json.dumps(merged(self.settings, changes or {}), default=str))
        return folder

    def start(self, ranks=1, *, hook=None, body=None, program=None, changes=None, variables=None, limits=None):
        """Each rank calls `body(job)` in place of the training loop, or `program(monitor)` in place of everything."""
        folder = self.write(changes)
        if limits:
            files.write_note(folder / "limits", limits)
        shared = {
            "WORLD_SIZE": str(ranks),
            "LOCAL_WORLD_SIZE": str(ranks),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "RL_ATTEMPT_DIR": str(folder),
            "RL_CPUS": "1",
        } | (variables or {})
        self.attempts.append(Attempt(folder, []))
        for number in map(str, range(ranks)):
            own = shared | {"RANK": number, "LOCAL_RANK": number}
            arguments = (folder / "config.yaml", own, folder / "log", hook, body, program)
            process = fork_server().Process(target=_rank, args=arguments)
            process.start()
            self.attempts[-1].processes.append(process)
        return self.attempts[-1]

    def go(self, ranks=1, *, ends=0, **options):
        """Run one attempt to its end, and check each rank's exit code."""
        attempt = self.start(ranks, **options)
        assert attempt.finish() == (ends if isinstance(ends, list) else [ends] * ranks)
        for row in files.read_rows(self.dir / "metrics.jsonl"):  # whatever the algorithm, back end and mode
            assert "train/loss" not in row or all(row[f"time/{name}"] > 0 for name in SPEEDS), row
        return attempt

    def metrics(self):
        """Without the times, which no two runs share."""
        rows = files.read_rows(self.dir / "metrics.jsonl")
        return [{key: value for key, value in row.items() if not key.startswith("time/")} for row in rows]

    def checkpoints(self):
        return sorted(path.name for path in (self.dir / "checkpoints").glob("*"))

    def samples(self):
        return {path.name: files.read_rows(path) for path in (self.dir / "samples").glob("*.jsonl")}

    def weights(self):
        from safetensors.torch import load_file

        return load_file(self.dir / "hf" / "model.safetensors")

    def assert_equals(self, other):
        """The same metrics and samples, and final weights that are the same bit for bit."""
        assert self.metrics() == other.metrics()
        assert self.samples() == other.samples()
        assert (self.dir / "hf/model.safetensors").read_bytes() == (other.dir / "hf/model.safetensors").read_bytes()


def tensors_in(folder):
    from safetensors.torch import load_file

    return {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}


def copy_checkpoints(source, run, *names, folder="checkpoints"):
    """Make `run` look as `source` did when these were its checkpoints."""
    for name in names:
        shutil.copytree(source.dir / "checkpoints" / name, run.dir / folder / name)
    if folder == "checkpoints":
        shutil.copy(source.dir / "metrics.jsonl", run.dir)
        shutil.copytree(source.dir / "samples", run.dir / "samples")
