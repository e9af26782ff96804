"""`python -m gpu_kit.train CONFIG` runs `python -m trainer` with the kit's shims.

If GPU_KIT_STOP_IN is N, the process sends itself TERM as its Nth update begins. A signal from outside could arrive
after a tiny run had ended.
"""

import contextlib
import itertools
import os
import signal
from collections.abc import Iterator
from typing import Any

from gpu_kit import shims
from trainer import __main__ as trainer
from trainer.core import allocator

STOP_IN = "GPU_KIT_STOP_IN"


def main() -> None:
    allocator.unify()
    shims.install()
    updates = itertools.count(1)

    @contextlib.contextmanager
    def stop_in_update(phase: str) -> Iterator[None]:
        if phase == "train" and str(next(updates)) == os.environ.get(STOP_IN):
            os.kill(os.getpid(), signal.SIGTERM)
        yield

    def work(resources: Any, worker: Any) -> None:
        resources.monitor.phase_observers.append(stop_in_update)
        worker.run()

    trainer.main(work)


if __name__ == "__main__":
    main()
