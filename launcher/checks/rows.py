"""Checks the rows of a run before it is queued."""

import contextlib

from launcher import console
from launcher.checks import episodes, ground_truths, hub_cache, model
from launcher.config.settings import Training
from trainer import rewards
from trainer.data import notices, open_split, row_check, template, used_splits
from trainer.data.rendering import Renderer
from trainer.environments.check import taken_columns
from trainer.models import hub, vision
from trainer.records.inputs import NONE, Inputs


def check(settings: Training, *, dry: bool = False, render: bool = True, inputs: Inputs = NONE) -> str:
    """Read and check every row that the run will use, and with `render` also what the chat template makes of it.

    Returns the fingerprint of the training data, or an empty string if that data was not read.
    """
    fingerprint, cache = "", hub_cache.for_submit(settings, dry=dry)
    renderer = _renderer(inputs.with_template(settings), cache) if render else None
    if renderer and settings.multi_turn:
        episodes.check_template(settings, renderer)
    source = inputs.source(settings)
    for split in used_splits(settings):
        with hub_cache.unless_uncached(settings):
            dataset = open_split(settings, split, cache=cache, keep=not dry, pinned=inputs.data_files(settings))
            ground_truths.check(settings, split, dataset)
            episodes.check_rows(settings, split, dataset, source)
            if dataset.first_with_images:
                teacher_model = settings.teacher_model if split == "train" else None
                student = model.architecture(settings.model, "model", cache, settings.train.backend)
                teacher_architecture = (
                    model.architecture(teacher_model, "teacher", cache, settings.train.backend)
                    if teacher_model
                    else None
                )
                vision.check_rows(settings, dataset.first_with_images, student, teacher_architecture)
            own_reward = bool(rewards.locate(settings.reward))
            found = notices(settings, split, dataset, own_reward, taken_columns(settings, source))
            found += row_check.check(dataset, split, renderer, not settings.generates) if renderer else []
            for notice in found:
                console.notice(notice)
            if split == "train":
                fingerprint = dataset.fingerprint
    return fingerprint


def _renderer(settings: Training, cache: hub.Cache) -> Renderer | None:
    """Return the run's chat template, or None if the tokenizer's files do not suffice. The job checks in any case."""
    with contextlib.suppress(hub.NotCachedError):  # the model's own check has reported it
        folder = hub.fetch(settings.model, cache=cache, patterns=hub.TOKENIZER_FILES)
        if tokenizer := template.read_tokenizer(folder, settings.data, cache):
            vocabulary = model.architecture(settings.model, "model", cache, settings.train.backend).vocabulary
            return Renderer(tokenizer, settings.data, vocabulary, settings.multi_turn)
    return None
