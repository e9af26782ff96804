"""Copies the code that a run depends on into its directory, so that later edits do not affect the run."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import trainer
from launcher.config.settings import Training
from launcher.runs import reward_code, reward_files
from trainer import rewards

COPY_BYTES = 256 << 20  # for each input; files beyond this are only fingerprinted


def take(target: Path, settings: Training, workdir: Path) -> None:
    """Copy the trainer package, the reward's code and the files that the reward names into `target`."""
    shutil.rmtree(target, ignore_errors=True)
    package = Path(trainer.__file__).parent
    for folder, _, names in os.walk(package):
        if wanted := [name for name in names if name.endswith((".py", ".json"))]:
            (copy := target / os.path.relpath(folder, package.parent)).mkdir(parents=True, exist_ok=True)
            for name in wanted:
                (copy / name).write_bytes(Path(folder, name).read_bytes())
    if file := _reward_file(settings.reward):
        (target / "reward").mkdir(0o700)  # it may hold a secret that only the original's folder protects
        for source, copy in _reward_code(target, settings.reward):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, copy)
        found = reward_files.find(file, settings.reward_kwargs, workdir, Path(settings.runs_dir))
        reward_files.pin(target, file, found, workdir, COPY_BYTES)


def reward_changed(target: Path, reward: str) -> bool:
    """Return whether the reward's code differs from its copy in `target`."""
    pairs = _reward_code(target, reward)
    return any(not copy.exists() or source.read_bytes() != copy.read_bytes() for source, copy in pairs)


def _reward_file(reward: str) -> Path | None:
    return location[0] if (location := rewards.locate(reward)) and location[0].is_file() else None


def _reward_code(target: Path, reward: str) -> Iterator[tuple[Path, Path]]:
    if file := _reward_file(reward):
        for path in reward_code.modules(file):
            yield path, target / "reward" / path.relative_to(file.parent)
