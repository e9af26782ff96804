"""`python -m gpu_kit.train CONFIG`: `python -m trainer` with the kit's shims.

If GPU_KIT_STOP_IN is N, the process sends itself TERM as its Nth update begins. A signal from outside could arrive
after a tiny run had ended.
"""

import itertools
import os
import signal
from typing import Any
from unittest import mock

from gpu_kit import shims
from trainer import __main__ as trainer
from trainer.core import allocator
from trainer.runtime.monitor import Monitor

STOP_IN = "GPU_KIT_STOP_IN"


def main() -> None:
    allocator.unify()
    shims.install()
    enter_phase, updates = Monitor.phase, itertools.count(1)

    def phase(monitor: Monitor, name: str, **options: Any) -> Any:
        if name == "train" and str(next(updates)) == os.environ.get(STOP_IN):
            os.kill(os.getpid(), signal.SIGTERM)
        return enter_phase(monitor, name, **options)

    with mock.patch.object(Monitor, "phase", phase):
        trainer.main()


if __name__ == "__main__":
    main()
