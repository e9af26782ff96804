"""Checks that a run's models accept its images, and that its image settings are valid.

Some models have an optional tower, which a run uses only if a row has images. It then records `model.vision=always`
in its settings and its checkpoints, so that whatever continues or reads the run has the same tensors.
"""

from pathlib import Path

from trainer.config import Config
from trainer.core.errors import UserError
from trainer.core.files import read_json
from trainer.models.architecture import Architecture

PROCESSOR_FILES = ["processor_config.json", "preprocessor_config.json"]
PIXELS = {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}  # the image processor's defaults


def recorded(config: Config, model: Architecture) -> Config:
    """Return the settings with `model.vision=always` if the model has been described with an optional tower."""
    if not (model.tower and model.optional_tower):
        return config
    return config.model_copy(update={"model": config.model.model_copy(update={"vision": "always"})})


def check_settings(config: Config, model: Architecture) -> None:
    """Check that the back end can train the model's vision tower, and that image settings have a tower to apply to."""
    if model.tower and not model.text_type and config.train.backend != "megatron" and not config.eval.only:
        raise UserError(
            f"train.backend={config.train.backend}: cannot train a model with a vision tower of this family; "
            "set train.backend=megatron"
        )
    given = {
        "train.freeze_vision": config.train.freeze_vision,
        "data.min_pixels": config.data.min_pixels,
        "data.max_pixels": config.data.max_pixels,
        "model.vision": config.model.sees and config.model.vision,
    }
    for key, value in given.items():
        if value and not model.tower:
            reason = "the model has no vision tower, or its tower is not used"
            if model.optional_tower:
                reason = "no row has images, so the model's vision tower is not used"
            raise UserError(f"{key}={value}: {reason}; remove it")


def pixels(config: Config, folder: Path) -> dict[str, int]:
    """Return the minimum and maximum number of pixels per image, under the image processor's names for them."""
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
        raise UserError(f"data.min_pixels={least}: is above data.max_pixels={most}; lower it, or raise the maximum")
    return {"shortest_edge": least, "longest_edge": most}


def check_rows(config: Config, where: str, model: Architecture, teacher: Architecture | None = None) -> None:
    """Check that the model and its teacher accept images. `where` names a row that has some."""
    if not model.tower:
        raise UserError(
            f"model.path={config.model.path}: accepts only text, but {where} has `images`; "
            "use a Qwen2.5-VL, Qwen3-VL or Qwen3.5 model with its vision tower, or remove the column"
        )
    if teacher and not (teacher.tower and teacher.tower.patch_sizes == model.tower.patch_sizes):
        raise UserError(
            f"teacher.path={config.teacher.path}: does not accept the same images as the student, "
            f"but {where} has `images`; use a teacher of the student's family"
        )
