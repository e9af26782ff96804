"""A torch profile of the steps in `log.profile_steps`."""

import contextlib
from collections.abc import Iterator

from trainer.setup import Setup


@contextlib.contextmanager
def of_step(run: Setup, step: int) -> Iterator[None]:
    if run.world.rank or step not in run.config.log.profile_steps:
        yield
        return
    from torch import profiler

    run.monitor.label = profiler.record_function
    try:
        with profiler.profile() as profile:
            yield
    finally:
        run.monitor.label = contextlib.nullcontext
    path = run.config.run_dir / "profiles" / f"step-{step:06}{'' if run.trains else '-generate'}.json.gz"
    path.parent.mkdir(exist_ok=True)
    profile.export_chrome_trace(str(path))
    run.monitor.attempt.say(f"the profile of step {step} is in {path}")
