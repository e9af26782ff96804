"""Refuses a budget of GPU-hours that would stop a job as soon as it starts. templates/budget.sh enforces the budget."""

from typing import TYPE_CHECKING

from launcher.config.settings import Resources
from trainer.core.errors import UserError

if TYPE_CHECKING:
    from launcher.runs.status import Status

EXIT_SECONDS = 5  # that the batch script keeps back


def check(settings: Resources, ranks: int) -> None:
    """Check that the budget leaves a job of this size some time to run."""
    if settings.max_gpu_hours and (seconds := settings.max_gpu_hours * 3600 / ranks) < 2 * EXIT_SECONDS:
        raise UserError(
            f"max_gpu_hours={settings.max_gpu_hours:g}: lasts {seconds:.1f} s on {ranks} GPU(s); raise it, since it "
            "counts the hours of all GPUs together"
        )


def check_resume(settings: Resources, before: Resources, now: "Status") -> None:
    """Check that a stopped run has some of its budget left. One that the budget has stopped needs a higher one."""
    if not (limit := settings.max_gpu_hours):
        return
    stopped = bool(now.failure and now.failure.cause == "budget") and limit <= (before.max_gpu_hours or 0)
    ranks = now.attempts[-1].gpus + now.attempts[-1].service_gpus if now.attempts else 0
    if stopped or (limit - now.gpu_hours) * 3600 < 2 * EXIT_SECONDS * ranks:
        raise UserError(
            f"max_gpu_hours={limit:g}: {now.run} has used {now.gpu_hours:.4g} GPU-hours, which leaves too little for "
            "another attempt; raise it, or set max_gpu_hours=null"
        )
