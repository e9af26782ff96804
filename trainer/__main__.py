"""`python -m trainer CONFIG`: one rank of a run."""

import os
import sys
from pathlib import Path

from trainer.core import allocator, signals
from trainer.core.attempt import EXIT_STOPPED, Attempt
from trainer.runtime import failures
from trainer.runtime.monitor import Monitor


def run(monitor: Monitor) -> int:
    from trainer import settings

    config, device = settings.load(Path(sys.argv[1]))
    monitor.timeout = 60 * config.watchdog.startup_minutes

    if config.eval.only:
        from trainer.setup import Setup

        session = Setup(config, device, monitor)

        from trainer import eval_only

        complete = eval_only.evaluate(session)
    else:
        from trainer.session import Session

        session = Session(config, device, monitor)

        from trainer import loop

        monitor.timeout = 60 * config.watchdog.minutes
        complete = loop.train(session)
    session.close()
    if complete and monitor.attempt.rank == 0:
        monitor.attempt.note("stopped", cause="completed")
    return 0 if complete else EXIT_STOPPED


def main() -> None:
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        print("usage: python -m trainer CONFIG (alone, or under torchrun)", file=sys.stderr)
        sys.exit(0 if sys.argv[1:] in (["-h"], ["--help"]) else 2)
    allocator.unify()
    monitor = Monitor(Attempt.from_environment())
    monitor.start()
    if monitor.attempt.rank == 0 and monitor.attempt.folder:  # the monitor passes a stop on to the other ranks
        signals.watch_stop_file(monitor.attempt.folder)
    try:
        code = run(monitor)
    except BaseException as error:
        code = failures.report(error, monitor)
    # The engines' destructors can wait for ever on ranks that have gone. Everything of ours is on the disk.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


if __name__ == "__main__":
    main()
