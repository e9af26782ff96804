"""Locates the hub cache and token that a job's ranks will use, both in the job and on the login node."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from launcher import console
from launcher.checks import vllm_service
from launcher.config.profiles import Profile
from launcher.config.settings import Training
from launcher.jobs import container
from trainer.config import Model
from trainer.data import hosted, template
from trainer.models import hub
from trainer.settings import absolute

LARGE_DOWNLOAD_BYTES = 2**30


def models(settings: Training) -> dict[str, Model]:
    """Return the models that the run loads, keyed by their config section."""
    return {"model": settings.model} | ({"teacher": teacher} if (teacher := settings.teacher_model) else {})


def is_used(settings: Training) -> bool:
    """Return whether the run takes a model, a data set or a chat template from the hub."""
    specs = (spec for split in settings.splits for spec in settings.data.specs(split))
    return (
        any(hub.looks_like_id(model.path) for model in models(settings).values())
        or bool(vllm_service.hub_models(settings))
        or any(map(hosted.Spec.parse, specs))
        or template.repository(settings.data.chat_template) is not None
    )


def in_job(settings: Training) -> str:
    """Return the cache folder as the job's ranks see it."""
    from huggingface_hub import constants

    return _profile_folder(settings) or constants.HF_HUB_CACHE


def on_login_node(settings: Training) -> str:
    """Return the cache folder as this machine sees it, which differs if a container mounts it at another path."""
    return os.path.expandvars(container.outside(settings.cluster.container, in_job(settings)))


def for_submit(settings: Training, *, dry: bool) -> hub.Cache:
    """Return the cache that the checks before submission use. Offline profiles and dry runs download nothing."""
    cluster = settings.cluster
    if cluster.offline:
        remedy = f"cluster={cluster.name} is offline, so first run `python -m launcher fetch` with the same arguments"
        return hub.Cache(on_login_node(settings) if is_used(settings) else None, True, remedy)
    cache = hub.Cache(only=dry, token=profile_token(cluster))
    # The profile may name a disk that only the compute nodes have.
    if _profile_folder(settings) and any(
        os.access(path, os.W_OK) for path in (on_login_node(settings), Path(on_login_node(settings)).parent)
    ):
        return replace(cache, folder=on_login_node(settings))
    return cache


def check_download(model: Model, key: str, cache: hub.Cache) -> None:
    """Check that the hub will let the job download a model's weights, and announce a large download.

    Reading the small files proves nothing about access, because they may have been in the cache already.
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
            f"{key}={model.path}: {size / 2**30:.0f} GiB are not in the hub's cache, and the job's GPUs would wait "
            "for the download; to download it now, run `python -m launcher fetch` with the same arguments"
        )


def environment(settings: Training) -> dict[str, str]:
    """Return the variables that point the ranks at the cache.

    A container image has its own home directory, and an offline job must use the cache that `submit` has checked.
    """
    needed = (settings.cluster.container.image or settings.cluster.offline) and is_used(settings)
    return {"HF_HUB_CACHE": in_job(settings)} if needed else {}


def profile_token(cluster: Profile) -> str | None:
    """Return the hub token that the ranks will find through `cluster.env`, if they will use it and it is readable."""
    path = cluster.env.get("HF_TOKEN_PATH") or (cluster.env.get("HF_HOME") and f"{cluster.env['HF_HOME']}/token")
    if path and not os.environ.get("HF_TOKEN"):
        with contextlib.suppress(OSError):
            return Path(os.path.expandvars(container.outside(cluster.container, path))).expanduser().read_text().strip()
    return None


def _profile_folder(settings: Training) -> str | None:
    env = settings.cluster.env
    folder = env.get("HF_HUB_CACHE") or (env.get("HF_HOME") and f"{env['HF_HOME']}/hub")
    return absolute(os.path.expandvars(folder), Path.cwd()) if folder else None


@contextlib.contextmanager
def unless_uncached(settings: Training) -> Iterator[None]:
    """Skip the enclosed checks with a notice if they need a download, which a dry run does not make."""
    try:
        yield
    except hub.NotCachedError as error:
        if settings.cluster.offline:
            raise
        console.notice(f"{error.repository} is not in the hub's cache, so a dry run does not check its files")
