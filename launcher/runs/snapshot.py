"""Copies the code that a run depends on into its directory, so that later edits do not affect the run."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import trainer
from launcher.config.settings import Training
from launcher.runs import reward_files
from trainer import rewards
from trainer.core.pinned import Pinned
from trainer.records.inputs import REWARD_FILES

COPY_BYTES = 256 << 20  # for each input; files beyond this are only fingerprinted


def take(target: Path, settings: Training) -> None:
    """Copy the trainer package, the reward's code and the files that the reward names into `target`."""
    shutil.rmtree(target, ignore_errors=True)
    package = Path(trainer.__file__).parent
    for folder, _, names in os.walk(package):
        if wanted := [name for name in names if name.endswith((".py", ".json"))]:
            (copy := target / os.path.relpath(folder, package.parent)).mkdir(parents=True, exist_ok=True)
            for name in wanted:
                (copy / name).write_bytes(Path(folder, name).read_bytes())
    for source, copy in _reward_code(target, settings.reward):
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, copy)  # with its permissions, since it may hold a secret
    if file := _reward_file(settings.reward):
        _pin_reward_data(target, file, settings)


def reward_changed(target: Path, reward: str) -> bool:
    """Return whether the reward's code differs from its copy in `target`."""
    pairs = _reward_code(target, reward)
    return any(not copy.exists() or source.read_bytes() != copy.read_bytes() for source, copy in pairs)


def _reward_file(reward: str) -> Path | None:
    return location[0] if (location := rewards.locate(reward)) and location[0].is_file() else None


def _reward_code(target: Path, reward: str) -> Iterator[tuple[Path, Path]]:
    if file := _reward_file(reward):
        for path in reward_files.modules(file):
            yield path, target / "reward" / path.relative_to(file.parent)


def _pin_reward_data(target: Path, file: Path, settings: Training) -> None:
    """Make a folder that can stand in for the reward's own: its code, copies of its data, and links to the rest."""
    if not (paths := reward_files.data(file, settings.reward_kwargs.values(), Path(settings.runs_dir))):
        return
    pinned = Pinned.take(target / REWARD_FILES, file.parent, paths, copy_bytes=COPY_BYTES)
    shutil.copytree(target / "reward", pinned.copies, dirs_exist_ok=True)
    for folder in [parent for parent, _, _ in pinned.copies.walk()]:
        for original in (file.parent / folder.relative_to(pinned.copies)).iterdir():
            wanted = original.name != "__pycache__" and not target.is_relative_to(original)
            if wanted and not (folder / original.name).exists():
                (folder / original.name).symlink_to(original)
    (pinned.copies / rewards.COMPLETE).touch()
