"""Whether a run's models can take its images, and its settings about them. Imports no torch."""

from pathlib import Path

from trainer.config import Config
from trainer.core.errors import UserError
from trainer.core.files import read_json
from trainer.models.architecture import Architecture

PROCESSOR_FILES = ["processor_config.json", "preprocessor_config.json"]
PIXELS = {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}  # the image processor's defaults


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


def pixels(config: Config, folder: Path) -> dict[str, int]:
    """The least and the most that an image may have, under the image processor's names for them."""
    data = config.data
    try:
        own = read_json(folder / PROCESSOR_FILES[0]).get("image_processor") or read_json(folder / PROCESSOR_FILES[1])
        size = PIXELS | (own.get("size") or {})
        least = int(data.min_pixels or own.get("min_pixels") or size["shortest_edge"])
        most = int(data.max_pixels or own.get("max_pixels") or size["longest_edge"])
    except (OSError, ValueError, TypeError, AttributeError):
        own = None
    if not own:
        raise UserError(f"model.path={config.model.path}: has no readable preprocessor_config.json; add it")
    if least > most:
        raise UserError(f"data.min_pixels={least}: is above data.max_pixels={most}; set both, the first lower")
    return {"shortest_edge": least, "longest_edge": most}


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
