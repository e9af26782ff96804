"""Reads the command of a service that is `vllm serve`, to check its GPUs and to pin its model."""

import argparse
import math
import os
import re
from pathlib import Path

from launcher.checks import commands
from launcher.config.settings import Training
from trainer.config import Model
from trainer.config.services import Service
from trainer.core.errors import UserError
from trainer.models import hub

FILES = [*hub.FILES, "*.py"]  # vLLM may be told to trust a model's own code
SIZES = {"-tp": "--tensor-parallel-size", "-pp": "--pipeline-parallel-size", "-dp": "--data-parallel-size"}


def _options(service: Service) -> argparse.Namespace | None:
    """Return the options that matter here, or None if the service is something else."""
    if Path(service.command[0]).name != "vllm" or service.command[1:2] != ["serve"]:
        return None
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in ("--model", "--revision", "--download-dir"):
        parser.add_argument(name, nargs="?")
    for short, name in SIZES.items():
        parser.add_argument(name, short, dest=short, type=int, default=1)
    # vLLM takes `_` for `-` in an option's name.
    words = [re.sub(r"^--[^=]*", lambda option: option[0].replace("_", "-"), word) for word in service.command[2:]]
    given = argparse.Namespace(model=words[0] if words and not words[0].startswith("-") else None)
    try:
        return parser.parse_known_args(words, given)[0]
    except argparse.ArgumentError:  # vLLM says what is wrong
        return None


def check(settings: Training, key: str, service: Service) -> None:
    """Refuse too few GPUs, and a model's folder that does not exist."""
    if not (options := _options(service)):
        return
    needed = math.prod(getattr(options, short) for short in SIZES)
    if needed > service.gpus and settings.cluster.device == "cuda":
        raise UserError(
            f"{key}.gpus={service.gpus}: its vLLM needs {needed} GPU(s), and sees only its own; set {key}.gpus={needed}"
        )
    path = os.path.normpath(Path(service.folder, model := options.model or ""))
    if model.startswith(("/", "./", "../")) and not (service.container or os.path.exists(path)):  # noqa: PTH110
        problem = f"{key}.command: there is no model at {path}"
        commands.missing(settings, problem, "give a folder, or a hub id (OWNER/NAME)")


def hub_models(settings: Training) -> dict[str, Model]:
    """Return the hub model of each service that takes one from the job's own cache, by the service's name."""
    found = {}
    for name, service in settings.services.items():
        options = _options(service)
        if not options or options.download_dir or any(each.startswith("HF_") for each in service.env):
            continue
        if hub.looks_like_id(options.model or "") and not os.path.exists(Path(service.folder, options.model)):  # noqa: PTH110
            found[name] = Model(path=options.model, revision=options.revision)
    return found


def key_of(name: str) -> str:
    return f"services.{name}.command"


def pin(settings: Training, cache: hub.Cache) -> Training:
    """Return the settings with a commit as the `--revision` of each of the `hub_models`."""
    services = dict(settings.services)
    for name, model in hub_models(settings).items():
        if (commit := hub.fetch(model, key_of(name), cache, ["config.json"]).name) != model.revision:
            words = services[name].command
            pairs = zip(["", *words], words, strict=False)
            kept = [word for before, word in pairs if before != "--revision" and not re.match(r"--revision(=|$)", word)]
            services[name] = services[name].model_copy(update={"command": [*kept, f"--revision={commit}"]})
    # A key that is set is stored, and a resumed run's copy of the trainer may be too old to know this one.
    return settings if services == settings.services else settings.model_copy(update={"services": services})
