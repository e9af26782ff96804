"""Checks the rows of a run before it is queued."""

from launcher import console
from launcher.checks import ground_truths, hub_cache, model
from launcher.config.settings import Training
from trainer.data import open_split, used_splits
from trainer.models import vision
from trainer.records.inputs import NONE, Inputs


def check(settings: Training, *, dry: bool = False, inputs: Inputs = NONE) -> str:
    """Read and check every row that the run will use.

    Returns the fingerprint of the training data, or an empty string if that data was not read.
    """
    fingerprint, cache = "", hub_cache.for_submit(settings, dry=dry)
    for split in used_splits(settings):
        with hub_cache.unless_uncached(settings):
            dataset = open_split(settings, split, cache=cache, keep=not dry, pinned=inputs.data_files(settings))
            ground_truths.check(settings, split, dataset)
            if dataset.first_with_images:
                teacher_model = settings.teacher_model if split == "train" else None
                student = model.architecture(settings.model, "model", cache, settings.train.backend)
                teacher_architecture = (
                    model.architecture(teacher_model, "teacher", cache, settings.train.backend)
                    if teacher_model
                    else None
                )
                vision.check_rows(settings, dataset.first_with_images, student, teacher_architecture)
            for notice in dataset.notices:
                console.notice(notice)
            if split == "train":
                fingerprint = dataset.fingerprint
    return fingerprint
