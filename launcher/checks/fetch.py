"""Downloads what a run needs from the Hugging Face hub into the cache, and pins it to commits."""

from collections.abc import Sequence
from typing import Any

from launcher import console
from launcher.checks import chain, hub_cache, vllm_service
from launcher.config import overrides
from launcher.config.settings import Training, compose
from launcher.runs import fork
from trainer import data, models
from trainer.config.entries import listed
from trainer.core.errors import UserError
from trainer.data import hosted, sources, template
from trainer.models import hub


def fetch_all(arguments: Sequence[str]) -> None:
    """Download the run's models and data, and print the settings that pin them to their commits.

    An offline `submit` finds the same commits without those settings.
    """
    given = training_settings(arguments)
    if not hub_cache.is_used(given):
        console.say("nothing to fetch: the run uses nothing from the hub")
        return
    token = hub_cache.profile_token(given.cluster)
    cache = hub.Cache(
        hub_cache.on_login_node(given), remedy="run this on a node that can reach the hub", progress=True, token=token
    )
    settings = vllm_service.pin(pin(given, cache), cache)
    remote = {name: model for name, model in hub_cache.models(settings).items() if hub.looks_like_id(model.path)}
    for name, model in remote.items():  # check first, so that an unusable model is not downloaded
        folder = hub.fetch(model, f"{name}.path", cache, ["config.json"])
        models.describe(folder / "config.json", model.path, f"{name}.path", settings.train.backend)
    pins = [f"data.chat_template={settings.data.chat_template}"] * bool(template.repository(given.data.chat_template))
    for split in settings.splits:
        for view, dataset in data.open_sources(settings, split, cache=cache).sources:
            for notice in dataset.notices:
                console.notice(view.origin.explain(notice))
        paths = {f"data.{split}.{entry.name}.path": entry.path for entry in settings.data.entries(split)}
        for key, specs in (paths or {f"data.{split}": getattr(settings.data, split)}).items():
            if any(map(hosted.Spec.parse, listed(specs))):
                pins.append(f"{key}={specs if isinstance(specs, str) else '[' + ','.join(specs) + ']'}")
    for name, model in remote.items():
        hub.weight_files(hub.fetch(model, f"{name}.path", cache), model.path, f"{name}.path")
        pins.append(f"{name}.revision={model.revision}")
    for name, model in vllm_service.hub_models(settings).items():
        key = vllm_service.key_of(name)
        hub.weight_files(hub.fetch(model, key, cache, vllm_service.FILES), model.path, key)
        console.say(f"services.{name}: {model.path} is at --revision={model.revision}")
    console.say(f"cached in {cache.folder}:")
    print(console.plain("\n".join(pins)))


def training_settings(arguments: Sequence[str], *, needs_data: bool = True) -> Training:
    """Return the training settings that `submit` would check, given the same arguments."""
    given = overrides.from_arguments(arguments)
    start = fork.source_of(str(given["from"])).config if given.get("from") else None
    settings = compose(given, (), start, needs_data=needs_data)
    if not isinstance(settings, Training):
        raise UserError(
            f"command={settings.command[0]}: a command has no model or data; give a training recipe instead"
        )
    settings = chain.Chain().with_models(settings)
    return settings.changed(chain.stand_ins(settings))


def pin(settings: Training, cache: hub.Cache) -> Training:
    """Return the settings with every hub model, data set and chat template pinned to a commit.

    Only small files are downloaded.
    """
    changes: dict[str, Any] = {}
    for name, model in hub_cache.models(settings).items():
        if hub.looks_like_id(model.path):
            commit = hub.fetch(model, f"{name}.path", cache, ["config.json"]).name
            changes[name] = getattr(settings, name).model_copy(update={"revision": commit})
    pinned: dict[str, Any] = {}
    if (repository := template.repository(settings.data.chat_template)) is not None:
        pinned["chat_template"] = f"{repository.name}@{cache.download(repository, hub.TOKENIZER_FILES).name}"
    for split in settings.splits:
        given = getattr(settings.data, split)
        if given and settings.data.entries(split):
            value: Any = [
                entry.model_copy(update={"path": _pinned(view, split, entry.path, cache)})
                for entry, view in zip(given, settings.sources(split), strict=True)
            ]
        else:
            value = given and _pinned(settings, split, given, cache)
        pinned |= {split: value} if value != given else {}
    return settings.model_copy(update=changes | {"data": settings.data.model_copy(update=pinned)})


def _pinned(view: Training, split: str, given: str | list[str], cache: hub.Cache) -> str | list[str]:
    """Return a source's paths with a commit for each that is on the hub."""
    with view.origin.explaining():
        selections = [(spec, sources.select(view.data, split, spec, cache)) for spec in listed(given)]
    specs = [selection.pinned if selection else spec for spec, selection in selections]
    return specs if isinstance(given, list) else specs[0]
