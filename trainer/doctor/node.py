"""`python -m trainer.doctor.node CONFIG`: the checks that need no engine.

They have a process of their own, so that the training step starts as fresh as a real run's.
"""

import os
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path

from trainer.control.attempt import Attempt
from trainer.control.signals import die_with_parent
from trainer.doctor import folder, packages
from trainer.doctor.findings import Finding, failed, report

COLLECTIVE_SECONDS = 180


def guarded(check: Callable[[], Finding], remedy: str) -> Finding:
    try:
        return check()
    except Exception as error:
        traceback.print_exc()
        return failed(f"{type(error).__name__}: {error}"[:500], remedy)


def examine(attempt: Attempt, config_file: Path) -> bool:
    if not report(attempt, "packages", packages.check()):
        return folder.meet(attempt, "examined", False)

    from trainer import settings
    from trainer.devices import probes
    from trainer.doctor import collectives

    config, kind = settings.load(config_file)
    probe = probes.select(kind, attempt.local_rank)
    local_ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    checks = {
        "driver": probe.driver,
        "compiler": probe.compiler,
        "GPUs": lambda: probe.gpus(local_ranks, config.rollout.gpu_memory_utilization),
    }
    remedy = "look at the log and at nvidia-smi on the node"
    fit = [report(attempt, name, guarded(check, remedy)) for name, check in checks.items()]
    if not folder.meet(attempt, "examined", all(fit)):
        return False

    def give_up() -> None:
        report(attempt, "collectives", failed(f"no answer within {COLLECTIVE_SECONDS} s", collectives.REMEDY))
        os._exit(1)

    timer = threading.Timer(COLLECTIVE_SECONDS, give_up)
    timer.daemon = True
    timer.start()
    finding = guarded(lambda: collectives.check(attempt, probe), collectives.REMEDY)
    timer.cancel()
    return report(attempt, "collectives", finding) and folder.meet(attempt, "reduced")


if __name__ == "__main__":
    die_with_parent()
    fit = examine(Attempt.from_environment(), Path(sys.argv[1]))
    os._exit(not fit)  # NCCL's destructors can wait for ranks that have gone
