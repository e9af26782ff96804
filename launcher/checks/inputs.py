"""The files that a run reads from outside its directory: pins them in the run, and lists them for a container."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from launcher.checks import hub_cache
from launcher.config.settings import Training
from launcher.runs.snapshot import COPY_BYTES
from trainer.config.entries import GYM
from trainer.core.pinned import BLOCK_BYTES, Pinned, Sampling
from trainer.data import Dataset, cache_folder, generated, open_sources, sources
from trainer.models import hub
from trainer.records import user_code
from trainer.records.inputs import NONE, Inputs, named

MODEL_FILES = [*hub.TOKENIZER_FILES, "generation_config.json", "*processor_config.json", "model*.safetensors*"]
IMAGE_SAMPLING = Sampling(3 * BLOCK_BYTES, 3)  # there may be millions, and an edit changes all of a compressed one


def pin(settings: Training, inputs: Inputs) -> None:
    """Pin each local input that the run has not pinned yet, or that `inputs` renews. Those on the hub have a commit."""
    pinned = replace(inputs, renewed=())
    local = [(key, value) for key, value in named(settings) if value.startswith(("/", GYM))]
    new = [(key, value) for key, value in local if not inputs.get(key, value)]
    for key, value in new:
        folder, path = pinned.folder(key, value), Path(value)
        assert folder
        if value.startswith(GYM):
            file = generated.file(value, key.removeprefix("data."), cache_folder(settings), keep=True)
            Pinned.take(folder, file.parent, [file], copy_bytes=COPY_BYTES)
        elif key in ("data.train", "data.eval"):
            files = sources.local(value, key.removeprefix("data."))
            Pinned.take(folder, Path(os.path.commonpath([file.parent for file in files])), files, copy_bytes=COPY_BYTES)
        elif not path.exists():  # the doctor's job makes its own model
            continue
        elif key != "data.chat_template":
            Pinned.take(folder, path, [], patterns=MODEL_FILES)
        elif path.is_dir():
            files = sorted({file for pattern in hub.TOKENIZER_FILES for file in path.glob(pattern) if file.is_file()})
            Pinned.take(folder, path, files, copy_bytes=COPY_BYTES)
        else:
            Pinned.take(folder, path.parent, [path], copy_bytes=COPY_BYTES)
    for split in settings.splits:
        if specs := [value for key, value in new if key == f"data.{split}"]:
            # Opening the copies also stores their hashes, which each rank would otherwise compute.
            cache = hub_cache.for_submit(settings, dry=False)
            rows = open_sources(settings, split, cache=cache, pinned=pinned.data_files(settings))
            if images := [path for dataset in rows.datasets for path in _image_paths(dataset)]:
                folder = pinned.folder(f"data.{split}", specs[0], images=True)
                assert folder
                Pinned.take(folder, Path("/"), images, sampling=IMAGE_SAMPLING)


def _image_paths(dataset: Dataset) -> Iterator[Path]:
    for index in range(len(dataset)) if dataset.first_with_images else ():
        yield from (image.source for image in dataset[index].images if isinstance(image.source, Path))


def paths(settings: Training, inputs: Inputs = NONE) -> list[Path]:
    """Return the existing paths that the ranks read, other than the run directory."""
    code, pinned = user_code.folders(settings), inputs.data_files(settings)
    found = [settings.data.chat_template, cache_folder(settings), *(folder.original for folder in code)]
    # A service's Python needs its whole environment, unless it is the system's, which an image has too.
    prefixes = [Path(each.python).parent.parent for each in settings.services.values() if each.python]
    found += [each for each in prefixes if any(os.path.lexists(each / mark) for mark in ("pyvenv.cfg", "conda-meta"))]
    found += [source.path for source in hub_cache.models(settings).values()]
    for split in settings.splits:
        for spec in filter(os.path.isabs, settings.data.specs(split)):
            files = pinned.get((split, spec)) or sources.local(spec, split)
            found += [spec, *{file.parent for file in files if str(file) != spec}]
    if hub_cache.environment(settings) and hub_cache.in_job(settings) == hub_cache.on_login_node(settings):
        found.append(hub_cache.in_job(settings))
    return [Path(path) for path in found if path and Path(path).is_absolute() and os.path.exists(path)]  # noqa: PTH110
