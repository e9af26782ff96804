"""Refuses a setting at which a run's older copy of the trainer would fail once its job starts."""

from collections.abc import Collection
from pathlib import Path

from launcher.config.settings import Training
from trainer.core import schema
from trainer.core.errors import UserError

KEYS = ("max_gpu_hours", "model.vision", "checkpoint.snapshot_every_steps", "checkpoint.export_merged")


def check(settings: Training, before: Training, *, refresh: bool) -> None:
    """Check the settings of a resume. `before` is the run's config.yaml, which lists every key of its trainer."""
    wanted, known = (schema.flatten(each.model_dump(mode="json", exclude_unset=True)) for each in (settings, before))
    for key in KEYS:
        if key in wanted and key not in known and not refresh:
            raise UserError(
                f"{key}={wanted[key]}: the run's copy of the trainer is older than this setting; add --refresh-code, "
                "which also takes your own code as it is now"
            )


def check_queue(code: Path, settings: Training, stand_ins: Collection[str]) -> None:
    """Refuse a future model, or a layout for each size, if the run's copy of the trainer in `code` cannot have it."""
    if (code / "trainer/export/awaited.py").exists():
        return
    if stand_ins or (settings.elastic and settings.parallelism == "auto"):
        what = "a model that does not exist yet" if stand_ins else "a layout for each size"
        raise UserError(f"{settings.name}: its copy of the trainer is too old for {what}; add --refresh-code")
