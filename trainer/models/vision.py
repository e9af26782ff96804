"""Whether a run's models can take its images, and its settings about them. Imports no torch."""

from trainer.config import Config
from trainer.errors import UserError
from trainer.models.architecture import Architecture


def check_settings(config: Config, model: Architecture) -> None:
    if model.tower and config.train.backend != "megatron" and not config.eval.only:
        raise UserError(f"train.backend={config.train.backend}: trains no model with a vision tower; use megatron")
    given = {
        "train.freeze_vision": config.train.freeze_vision,
        "data.min_pixels": config.data.min_pixels,
        "data.max_pixels": config.data.max_pixels,
    }
    for key, value in given.items():
        if value and not model.tower:
            raise UserError(f"{key}={value}: the model has no vision tower that is run; drop it")


def check_rows(config: Config, where: str, model: Architecture, teacher: Architecture | None = None) -> None:
    """`where` is a row that has images."""
    if not model.tower:
        raise UserError(
            f"model.path={config.model.path}: is run on text alone, but {where} has `images`; "
            "use a Qwen2.5-VL model, or drop the column"
        )
    if teacher and not (teacher.tower and teacher.tower.cutting == model.tower.cutting):
        raise UserError(
            f"teacher.path={config.teacher.path}: cannot take the student's pixels, and {where} has `images`; "
            "use a teacher of the student's family"
        )
