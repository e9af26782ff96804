"""The hub cache that a job's ranks will use, as they see it and as the login node does."""

import os
from dataclasses import replace
from pathlib import Path

from launcher import console
from launcher.config.settings import Training
from launcher.jobs import container, hub_token
from trainer import data
from trainer.config import Model
from trainer.data import hosted, sources, template
from trainer.models import hub
from trainer.settings import absolute

LARGE_DOWNLOAD_BYTES = 2**30


def models(settings: Training) -> dict[str, Model]:
    """The models that the run loads, by section."""
    return {"model": settings.model} | ({"teacher": teacher} if (teacher := settings.teacher_model) else {})


def is_used(settings: Training) -> bool:
    specs = (spec for split in data.used_splits(settings) for spec in sources.specs(settings.data, split))
    return (
        any(hub.looks_like_id(model.path) for model in models(settings).values())
        or any(map(hosted.Spec.parse, specs))
        or template.repository(settings.data.chat_template) is not None
    )


def in_job(settings: Training) -> str:
    from huggingface_hub import constants

    return _of_profile(settings) or constants.HF_HUB_CACHE


def here(settings: Training) -> str:
    """The same folder outside the container, if the profile mounts it at another path."""
    return os.path.expandvars(container.outside(settings.cluster.container, in_job(settings)))


def for_submit(settings: Training, *, dry: bool) -> hub.Cache:
    cluster = settings.cluster
    if cluster.offline:
        remedy = f"cluster={cluster.name} is offline, so first run `python -m launcher fetch` with the same arguments"
        return hub.Cache(here(settings) if is_used(settings) else None, True, remedy)
    cache = hub.Cache(only=dry, token=hub_token.of_profile(cluster))
    # The profile may name a disk that only the compute nodes have.
    if _of_profile(settings) and any(
        os.access(path, os.W_OK) for path in (here(settings), Path(here(settings)).parent)
    ):
        return replace(cache, folder=here(settings))
    return cache


def check_download(model: Model, key: str, cache: hub.Cache) -> None:
    """Refuse a model whose weights the hub would not give to the job, and announce a large download.

    The small files that `submit` reads prove nothing about access if they were in the cache already.
    """
    from huggingface_hub import errors, get_cached_repo_tree, get_hf_file_metadata, hf_hub_url, utils

    snapshot = hub.fetch(model, key, cache, ["config.json"])
    try:
        files = get_cached_repo_tree(model.path, revision=snapshot.name, cache_dir=cache.folder)
    except errors.CachedRepoTreeNotFoundError:  # the hub is not reachable from here
        return
    wanted = utils.filter_repo_objects(files, allow_patterns=hub.FILES, key=lambda file: file.path)
    if not (missing := [file for file in wanted if not (snapshot / file.path).exists()]):
        return
    largest = max(missing, key=lambda file: file.size)
    try:
        get_hf_file_metadata(hf_hub_url(model.path, largest.path, revision=snapshot.name), token=cache.token)
    except errors.HfHubHTTPError as error:
        if error.response.status_code in (401, 403):
            raise cache.denied(hub.Repository(key, model.path, model.revision)) from None
    except (utils.httpx.HTTPError, errors.OfflineModeIsEnabled):
        pass  # the nodes may still reach it
    if (size := sum(file.size for file in missing)) >= LARGE_DOWNLOAD_BYTES:
        console.notice(
            f"{key}={model.path}: {size / 2**30:.0f} GiB are not in the hub's cache, and the job's GPUs would wait for "
            "the download; `python -m launcher fetch` with the same arguments does it here"
        )


def environment(settings: Training) -> dict[str, str]:
    """An image has a home of its own, and an offline job must look where `submit` has."""
    needed = (settings.cluster.container.image or settings.cluster.offline) and is_used(settings)
    return {"HF_HUB_CACHE": in_job(settings)} if needed else {}


def _of_profile(settings: Training) -> str | None:
    env = settings.cluster.env
    folder = env.get("HF_HUB_CACHE") or (env.get("HF_HOME") and f"{env['HF_HOME']}/hub")
    return absolute(os.path.expandvars(folder), Path.cwd()) if folder else None
