"""The folders of the user's code that a run keeps copies of: the reward's, and those of its environment and tools."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from trainer import rewards
from trainer.config import Config
from trainer.environments import specs

KEYS = ("reward", "environment", "tools")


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


def of_reward(config: Config) -> CodeFolder | None:
    location = rewards.locate(config.reward)
    return CodeFolder("reward", location[0].parent, "reward") if location else None


def of_episodes(config: Config) -> list[CodeFolder]:
    """Return the folders of the environment and the tools. Files of one folder share a copy, and so their imports."""
    folders: dict[Path, CodeFolder] = {}
    for key, file in specs.named_files(config):
        name = f"episodes-{hashlib.sha256(os.fsencode(file.parent)).hexdigest()[:12]}"
        folders.setdefault(file.parent, CodeFolder(key, file.parent, name))
    return list(folders.values())


def folders(config: Config) -> list[CodeFolder]:
    """Return all folders, in the order of `KEYS`."""
    return [*filter(None, [of_reward(config)]), *of_episodes(config)]
