"""`python -m trainer.doctor.node CONFIG`: the checks that need no engine.

They run in a separate process, so that the doctor's training step starts in a clean one, as a real run does.
"""

import os
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path

from trainer.core.attempt import Attempt
from trainer.core.signals import die_with_parent
from trainer.doctor import folder, packages
from trainer.records.findings import Finding, failed, report

COLLECTIVE_SECONDS = 180


def guarded(check: Callable[[], Finding], remedy: str) -> Finding:
    """Run a check, and turn any exception into a failure with `remedy`."""
    try:
        return check()
    except Exception as error:
        traceback.print_exc()
        return failed(f"{type(error).__name__}: {error}"[:500], remedy)


def report_in_time(attempt: Attempt, name: str, check: Callable[[], Finding], remedy: str) -> bool:
    """Run and report a check that could wait forever for other ranks. The process exits if it takes too long."""

    def give_up() -> None:
        report(attempt, name, failed(f"did not finish within {COLLECTIVE_SECONDS} s", remedy))
        os._exit(1)

    timer = threading.Timer(COLLECTIVE_SECONDS, give_up)
    timer.daemon = True
    timer.start()
    finding = guarded(check, remedy)
    timer.cancel()
    return report(attempt, name, finding)


def examine(attempt: Attempt, config_file: Path) -> bool:
    """Run and report the checks of this node and of the network. Return whether the doctor can go on."""
    if not report(attempt, "packages", packages.check()):
        return folder.meet(attempt, "examined", False)

    from trainer import settings
    from trainer.core import yamlio
    from trainer.devices import probes
    from trainer.doctor import collectives, hub

    config, kind = settings.load(config_file)
    cache = guarded(lambda: hub.check_cache(os.environ.get("RL_HUB_MARK", "")), hub.OTHER_CACHE)
    report(attempt, "hub cache", cache)
    report(attempt, "hub", hub.check_connection(attempt.local_rank))
    probe = probes.select(kind, attempt.local_rank)
    local_ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    checks = {
        "driver": probe.driver,
        "compiler": lambda: probe.compiler(config.rollout.vllm),
        "GPUs": lambda: probe.gpus(local_ranks, config.rollout.gpu_memory_utilization),
    }
    remedy = "look at the log and at nvidia-smi on the node"
    fit = [report(attempt, name, guarded(check, remedy)) for name, check in checks.items()]
    if not folder.meet(attempt, "examined", all(fit)):
        return False

    has_racks = bool(yamlio.load_file(config_file).get("cluster", {}).get("nodes_per_rack"))
    links = collectives.Collectives(attempt, probe, has_racks)
    if not report_in_time(attempt, "collectives", links.all_ranks, collectives.REMEDY):
        return False
    report_in_time(attempt, "NVLink", links.nvlink, collectives.NVLINK_REMEDY)
    report(attempt, "racks", links.racks())
    return folder.meet(attempt, "reduced")


if __name__ == "__main__":
    die_with_parent()
    fit = examine(Attempt.from_environment(), Path(sys.argv[1]))
    os._exit(not fit)  # NCCL's destructors can wait for ranks that have gone
