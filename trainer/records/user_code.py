"""The folders of the user's code that a run keeps copies of. Every setting that names a file is in `named`."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from trainer import rewards
from trainer.config import Config
from trainer.config.services import Service
from trainer.environments import specs
from trainer.records import algorithm_code, service_code

SOURCE_KEYS = ("reward", "environment", "tools", "agent")
KEYS = (*SOURCE_KEYS, "services", "loss", "advantage")  # the last two are under `algorithm`


@dataclass(frozen=True)
class CodeFolder:
    """A folder from which settings name files. It follows from the settings alone, so the originals need not exist."""

    key: str  # the first setting that names a file in it
    original: Path
    name: str  # of its copy in `code/N`

    @property
    def files_name(self) -> str:
        """The name of the folder in `code/N` that pins the files which the code names."""
        return f"{self.name}-files"


class Named(NamedTuple):
    """A file of code that a setting names."""

    folder: CodeFolder
    file: Path
    arguments: Mapping[str, Any]  # with which it is called. They may name further files


def named(config: Config) -> Iterator[Named]:
    """Yield each file of code that the settings name."""
    for view in config.views:
        if (folder := of_reward(view)) and (location := rewards.locate(view.reward)):
            yield Named(folder, location[0], view.reward_kwargs)
        for key, file in specs.named_files(view):
            yield Named(_of_episode_file(key, file), file, view.environment_kwargs if key == "environment" else {})
    yield from of_algorithm(config)
    for service in config.services.values():
        yield from of_service(service)


def of_service(service: Service) -> Iterator[Named]:
    """Yield a service's folder, which stands for its scripts there, and then each of its scripts elsewhere."""
    home, arguments = Path(service.folder), {"command": service_code.words(service), "env": service.env}
    yield Named(of_service_folder(home), home, arguments)
    for file in service_code.outside(service).values():
        yield Named(of_service_folder(file.parent), file, {})


def of_service_folder(folder: Path) -> CodeFolder:
    return CodeFolder("services", folder, _name("services", folder))


def of_algorithm(config: Config) -> Iterator[Named]:
    """Yield the files of the user's own loss and advantage function. A run that only evaluates needs neither."""
    targets = {} if config.eval.only else algorithm_code.targets(config.algorithm)
    for key, target in targets.items():
        assert target.file
        folder = CodeFolder(key, target.file.parent, _name("algorithm", target.file.parent))
        yield Named(folder, target.file, getattr(config.algorithm, f"{key}_kwargs"))


def choices(config: Config) -> list[Any]:
    """Return the values of the run's own settings that choose code."""
    commands = {name: (service.command, service.folder) for name, service in config.services.items()}
    return [*(getattr(config, key) for key in SOURCE_KEYS), commands, config.algorithm.loss, config.algorithm.advantage]


def folders(config: Config) -> list[CodeFolder]:
    """Return all folders, each once."""
    return _distinct([each.folder for each in named(config)])


def of_reward(view: Config) -> CodeFolder | None:
    """Return the folder of one source's reward."""
    if not (location := rewards.locate(view.reward)):
        return None
    folder = location[0].parent
    return CodeFolder("reward", folder, _name("reward", folder) if "reward" in view.origin.owners else "reward")


def of_episodes(view: Config) -> list[CodeFolder]:
    """Return the folders of one source's environment, tools or agent. Files of a folder share a copy."""
    return _distinct([_of_episode_file(key, file) for key, file in specs.named_files(view)])


def _of_episode_file(key: str, file: Path) -> CodeFolder:
    return CodeFolder(key, file.parent, _name("episodes", file.parent))


def _name(kind: str, folder: Path) -> str:
    return f"{kind}-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]}"


def _distinct(every: list[CodeFolder]) -> list[CodeFolder]:
    first: dict[str, CodeFolder] = {}
    for folder in every:
        first.setdefault(folder.name, folder)
    return list(first.values())
