"""Writes a torch profile of the steps in `log.profile_steps`."""

import contextlib
from collections.abc import Iterator

from trainer.config import Config
from trainer.runtime.monitor import Monitor


@contextlib.contextmanager
def of_step(config: Config, monitor: Monitor, rank: int, step: int, suffix: str = "") -> Iterator[None]:
    """Profile the enclosed work with its phases marked, if this is rank 0 of its side and the step is listed."""
    if rank or step not in config.log.profile_steps:
        yield
        return
    from torch import profiler

    monitor.phase_observers.append(profiler.record_function)
    try:
        with profiler.profile() as profile:
            yield
    finally:
        monitor.phase_observers.remove(profiler.record_function)
    path = config.run_dir / "profiles" / f"step-{step:06}{suffix}.json.gz"
    path.parent.mkdir(exist_ok=True)
    profile.export_chrome_trace(str(path))
    monitor.attempt.say(f"the profile of step {step} is in {path}")
