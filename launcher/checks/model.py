"""Checks the model, the teacher and the chat template before a run is queued."""

import contextlib
from pathlib import Path

from launcher import console
from launcher.checks import fetch, hub_cache, images, stop_token, vllm_service
from launcher.config.settings import Training
from trainer import models
from trainer.config import Model
from trainer.core.errors import UserError
from trainer.data import template
from trainer.models import adapters, hub, positions, teacher, vision
from trainer.models.families import generic
from trainer.models.hub_config import HubConfig
from trainer.records.inputs import NONE, Inputs


def check(settings: Training, *, dry: bool, inputs: Inputs = NONE) -> Training:
    """Check the model, the teacher and the chat template, and return the settings with hub revisions pinned.

    They also record whether the run uses an optional vision tower.
    """
    cache = hub_cache.for_submit(settings, dry=dry)
    with contextlib.suppress(hub.NotCachedError):  # it is raised again below, or in `data`
        settings = fetch.pin(settings, cache)
    with hub_cache.unless_uncached(settings):
        settings = with_vision(settings, cache, inputs)
        student = architecture(settings.model, "model", cache, settings.train.backend)
        settings.longest(student.max_positions)
        positions.check(settings, student)
        vision.check_settings(settings, student)
        _check_routing_replay(settings, student)
        for notice in adapters.notices(student, settings):
            console.notice(notice)
        for name, source in hub_cache.models(settings).items():
            _check_files(settings, source, f"{name}.path", cache, dry=dry)
        if student.tower:
            vision.pixels(settings, hub.fetch(settings.model, cache=cache, patterns=vision.PROCESSOR_FILES))
        if not student.mappings:
            _print_generic_notices(settings.model, "model.path", cache)
        for view in inputs.with_template(settings).views:
            with view.origin.explaining():
                _check_chat_template(view, cache)
        stop_token.check(inputs.with_template(settings), cache)
        if teacher_model := settings.teacher_model:
            teacher_architecture = architecture(teacher_model, "teacher", cache, settings.train.backend)
            if not teacher_architecture.mappings:
                _print_generic_notices(teacher_model, "teacher.path", cache)
            student_tokenizer, teacher_tokenizer = (
                _tokenizer_folder(settings.model, "model", cache),
                _tokenizer_folder(teacher_model, "teacher", cache),
            )
            teacher.check(student_tokenizer, student, teacher_tokenizer, teacher_architecture)
    with hub_cache.unless_uncached(settings):
        settings = vllm_service.pin(settings, cache)
        for name, source in vllm_service.hub_models(settings).items():
            _check_files(settings, source, vllm_service.key_of(name), cache, dry=dry)
    return settings


def with_vision(settings: Training, cache: hub.Cache, inputs: Inputs = NONE) -> Training:
    """Return the settings with the decision whether the run uses an optional vision tower."""
    student = architecture(settings.model, "model", cache, settings.train.backend)
    return images.with_vision(settings, student, cache, inputs)


def architecture(source: Model, section: str, cache: hub.Cache, backend: str) -> models.Architecture:
    """Return the architecture of the model in config section `section`, read from its config.json."""
    key = f"{section}.path"
    if not hub.looks_like_id(source.path):
        if not Path(source.path).is_dir():
            raise UserError(f"{key}={source.path}: no such folder; give a model's folder, or a hub id (OWNER/NAME)")
        if source.revision:
            raise UserError(
                f"{section}.revision={source.revision}: {key} is a folder, and only hub models have revisions; remove "
                "this setting"
            )
    file = hub.fetch(source, key, cache, ["config.json"]) / "config.json"
    return models.describe(file, source.path, key, backend, source.sees)


def _check_routing_replay(settings: Training, model: models.Architecture) -> None:
    latent = any(attention.latent for attention in model.distinct_attention)
    if settings.train.routing_replay == "vllm" and settings.cluster.device == "cpu" and latent:
        raise UserError(
            "train.routing_replay=vllm: needs vLLM's prefix cache, which it lacks for latent attention on a CPU; use "
            "train.routing_replay=trainer here"
        )


def _print_generic_notices(source: Model, key: str, cache: hub.Cache) -> None:
    file, setting = hub.fetch(source, key, cache, ["config.json"]) / "config.json", f"{key}={source.path}"
    for doubt in generic.doubts(HubConfig(models.read_config(file, setting), setting)):
        console.notice(doubt)


def _tokenizer_folder(source: Model, section: str, cache: hub.Cache) -> Path:
    """Return the folder that holds a model's tokenizer.

    It can be missing from a cached model: `plan` caches only the config, and a dry run downloads nothing.
    """
    folder = hub.fetch(source, key := f"{section}.path", cache, ["tokenizer*.json", "tiktoken.model"])
    if cache.only and hub.looks_like_id(source.path) and not any(folder.glob("tokenizer*")):
        raise cache.lacks(hub.Repository(key, source.path, source.revision))
    return folder


def _check_files(settings: Training, source: Model, key: str, cache: hub.Cache, *, dry: bool) -> None:
    if settings.cluster.offline or not hub.looks_like_id(source.path):
        _check_weights(source, key, cache)
    elif not dry:
        hub_cache.check_download(source, key, cache)


def _check_weights(source: Model, key: str, cache: hub.Cache) -> None:
    folder = hub.fetch(source, key, cache)
    if not hub.looks_like_id(source.path):
        hub.weight_files(folder, source.path, key)
        for notice in hub.ignored_files(folder, f"{key}={source.path}"):
            console.notice(notice)
        return
    # A cache that was filled by an older hub client has no file listing, so look for the files themselves.
    with contextlib.suppress(UserError):
        if hub.weight_files(folder, source.path) and any(folder.glob("tokenizer*")):
            return
    raise cache.lacks(hub.Repository(key, source.path, source.revision))


def _check_chat_template(settings: Training, cache: hub.Cache) -> None:
    if path := template.locate(settings.data, cache):
        template.check(template.read(path, settings.data), settings.data)
    elif settings.data.chat_template_kwargs or settings.data.system_prompt:
        folder = hub.fetch(settings.model, cache=cache, patterns=["tokenizer_config.json", "chat_template.*"])
        template.check(template.of_folder(folder), settings.data)
