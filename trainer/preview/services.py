"""Runs the services for as long as a preview needs them. They are not restarted."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from trainer.config import Config
from trainer.config.services import variable
from trainer.core.errors import UserError
from trainer.devices import for_services
from trainer.records.inputs import NONE
from trainer.services import launch, ports
from trainer.services.process import ServiceProcess


@contextlib.contextmanager
def running(config: Config) -> Iterator[bool]:
    """Start the services whose URL the user has not set, except for those with GPUs. Yield whether all are there."""
    own = {name: ports.claim() for name in config.services if not os.environ.get(variable(name))}
    for name, port in own.items():
        launch.announce(name, port)
    missing = [name for name in own if config.services[name].gpus]
    for name in missing:
        print(
            f"notice: services.{name} needs GPUs, so preview does not start it, and calls no reward; to use a server "
            f"that is already running, set {variable(name)}",
            file=sys.stderr,
        )
    with contextlib.ExitStack() as stack:
        logs, processes = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        cpus, vllm = sorted(os.sched_getaffinity(0)), for_services.vllm_command("cpu")
        for name in own.keys() - missing:
            start = launch.Launch(name, config.services[name], own[name], NONE, dict(os.environ), cpus, (), vllm)
            processes[name] = ServiceProcess(start, logs / name)
            stack.callback(processes[name].stop)
        for name, process in processes.items():
            if problem := process.wait_until_ready():
                raise UserError(f"services.{name}: {problem}. {process.last_words()}")
        yield not missing
