"""`python -m trainer CONFIG` runs one rank of a run."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer.core import allocator, signals
from trainer.core.attempt import Attempt
from trainer.core.errors import Ended, Stop
from trainer.records import phase_log
from trainer.runtime import failures
from trainer.runtime.monitor import Monitor
from trainer.runtime.phase_clock import PhaseClock

# Called with a rank's `Resources` and its worker, once both are built.
Work = Callable[[Any, Any], None]


def run(config_file: Path, monitor: Monitor, clock: PhaseClock, work: Work) -> None:
    """Build this rank and do its work. The imports are slow, so they come after the monitor has started to listen."""
    from trainer import settings

    config, device_kind = settings.load(config_file)
    monitor.timeout = 60 * config.watchdog.startup_minutes
    attempt = monitor.attempt
    if attempt.folder and attempt.rank == config.training_ranks(attempt.ranks):
        clock.record(attempt.folder / phase_log.OF_GENERATORS, config.generators)

    from trainer.resources import Resources

    resources = Resources(config, device_kind, monitor)

    from trainer import build
    from trainer.loop import Trainer

    with (
        build.worker(resources) as worker,
        clock.working(worker.position if isinstance(worker, Trainer) else None),
    ):
        work(resources, worker)
    if monitor.attempt.rank == 0:
        monitor.attempt.note("stopped", cause="completed")


def main(work: Work = lambda resources, worker: worker.run()) -> None:
    """Run the rank, and end the process with 0 (complete), 75 (saved and stopped), 2 (the user's error) or 1."""
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        print("usage: python -m trainer CONFIG (alone, or under torchrun)", file=sys.stderr)
        sys.exit(0 if sys.argv[1:] in (["-h"], ["--help"]) else 2)
    allocator.unify()
    monitor = Monitor(Attempt.from_environment())
    monitor.start()
    clock = PhaseClock()
    monitor.phase_observers.append(clock.observe)
    monitor.on_suspension = clock.set_suspended
    if monitor.attempt.rank == 0 and monitor.attempt.folder:  # the monitor passes a stop on to the other ranks
        signals.watch_stop_file(monitor.attempt.folder)
        clock.record(monitor.attempt.folder / phase_log.OF_TRAINERS)
    try:
        run(Path(sys.argv[1]), monitor, clock, work)
        code = 0
    except Stop:
        code = monitor.stop_code
    except Ended as ended:
        code = ended.code
    except BaseException as error:
        code = failures.report(error, monitor)
    clock.close()
    # The engines' destructors can wait for ever on ranks that have exited. All of our files are on the disk by now.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


if __name__ == "__main__":
    main()
