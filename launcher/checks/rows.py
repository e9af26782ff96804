"""Checks the rows of a run before it is queued."""

import contextlib

from launcher import console
from launcher.checks import episodes, ground_truths, hub_cache, model
from launcher.config.settings import Training
from trainer import rewards
from trainer.data import Dataset, Split, SplitRows, notices, open_sources, row_check, template
from trainer.data.rendering import Renderer
from trainer.environments import columns
from trainer.models import hub, vision
from trainer.records.inputs import NONE, Inputs


def check(settings: Training, *, dry: bool = False, render: bool = True, inputs: Inputs = NONE) -> SplitRows | None:
    """Read and check every row that the run will use, and with `render` also what the chat template makes of it.

    Returns the training data, or None if that was not read.
    """
    training, cache, renderers = None, hub_cache.for_submit(settings, dry=dry), {}
    for view in inputs.with_template(settings).views if render else ():
        with view.origin.explaining():
            renderers[view.origin.key] = renderer = _renderer(view, cache)
            if renderer and view.multi_turn:
                episodes.check_template(view, renderer)
    for split in settings.splits:
        with hub_cache.unless_uncached(settings):
            rows = open_sources(settings, split, cache=cache, keep=not dry, pinned=inputs.data_files(settings))
            for view, dataset in zip(settings.sources(split), rows.datasets, strict=True):
                with view.origin.explaining():
                    _check_source(view, split, dataset, renderers.get(view.origin.key), cache, inputs)
            training = rows if split == "train" else training
    return training


def _check_source(
    view: Training, split: Split, dataset: Dataset, renderer: Renderer | None, cache: hub.Cache, inputs: Inputs
) -> None:
    source, backend = inputs.source(view), view.train.backend
    ground_truths.check(view, split, dataset)
    episodes.check_rows(view, split, dataset, source)
    if dataset.first_with_images:
        teacher = view.teacher_model if split == "train" else None
        student = model.architecture(view.model, "model", cache, backend)
        teacher_architecture = model.architecture(teacher, "teacher", cache, backend) if teacher else None
        vision.check_rows(view, dataset.first_with_images, student, teacher_architecture)
    found = notices(view, split, dataset, bool(rewards.locate(view.reward)), columns.taken(view, source))
    found += row_check.check(dataset, split, renderer, not view.generates) if renderer else []
    for notice in found:
        console.notice(view.origin.explain(notice))


def _renderer(settings: Training, cache: hub.Cache) -> Renderer | None:
    """Return the run's chat template, or None if the tokenizer's files do not suffice. The job checks in any case."""
    with contextlib.suppress(hub.NotCachedError):  # the model's own check has reported it
        folder = hub.fetch(settings.model, cache=cache, patterns=hub.TOKENIZER_FILES)
        if tokenizer := template.read_tokenizer(folder, settings.data, cache):
            vocabulary = model.architecture(settings.model, "model", cache, settings.train.backend).vocabulary
            return Renderer(tokenizer, settings.data, vocabulary, settings.multi_turn)
    return None
