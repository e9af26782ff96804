"""The inputs that a run pinned when it was submitted, so that every attempt trains on the same ones.

A run without `inputs/` reads the original files. That is so for one from release 0.1.0, or one started by `torchrun`.
"""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from trainer.config import Config
from trainer.core.attempt import Attempt
from trainer.core.errors import UserError
from trainer.core.pinned import Pinned
from trainer.data import sources, used_splits
from trainer.records import catalog

NAMED_FILES = 3  # in a message
REWARD_FILES = "reward-files"  # a folder beside the copy of the reward's code


def named(config: Config) -> Iterator[tuple[str, str]]:
    """Yield the key and the value of each setting that names an input other than the reward."""
    yield "model.path", config.model.path
    if config.teacher_model:
        yield "teacher.path", config.teacher_model.path
    if config.data.chat_template:
        yield "data.chat_template", config.data.chat_template
    for split in used_splits(config):
        yield from ((f"data.{split}", spec) for spec in sources.specs(config.data, split))


@dataclass(frozen=True)
class Inputs:
    """What the run in `run_dir` has pinned, apart from the settings in `renewed`, which are to be pinned anew."""

    run_dir: Path | None = None
    code: Path | None = None  # the run's copy of the code, `code/N`
    renewed: Collection[str] = ()

    @classmethod
    def of(cls, config: Config, attempt: Attempt) -> Self:
        return cls(config.run_dir, attempt.reward_snapshot and attempt.reward_snapshot.parent)

    def folder(self, key: str, value: str, images: bool = False) -> Path | None:
        """Return the folder for the files that a setting names, or for the images that its rows name."""
        if key == "reward" and not images:
            return self.code and self.code / REWARD_FILES
        name = f"{key}-{hashlib.sha256(value.encode(errors='replace')).hexdigest()[:12]}{'-images' * images}"
        return self.run_dir and self.run_dir / "inputs" / name

    def get(self, key: str, value: str, images: bool = False) -> Pinned | None:
        folder = self.folder(key, value, images)
        return Pinned.read(folder) if folder and key not in self.renewed else None

    def data_files(self, config: Config) -> sources.Pinned:
        """Return the files that each value of `data.train` and `data.eval` stood for, and where to read them."""
        specs = [(split, spec) for split in used_splits(config) for spec in sources.specs(config.data, split)]
        found = {(split, spec): self.get(f"data.{split}", spec) for split, spec in specs}
        return {(split, spec): pinned.locations for (split, spec), pinned in found.items() if pinned}

    def with_template[C: Config](self, config: C) -> C:
        """Return the settings with `data.chat_template` naming the run's copy, to render rows with."""
        data = config.data
        if not (data.chat_template and (pinned := self.get("data.chat_template", data.chat_template))):
            return config
        copy = pinned.locations.get(Path(data.chat_template), pinned.copies)  # a file, or a tokenizer's folder
        return config.model_copy(update={"data": data.model_copy(update={"chat_template": str(copy)})})

    def reward_folder(self, config: Config) -> Path | None:
        """Return the folder to load the reward from: with the files beside it, if the originals have changed."""
        pinned = self.get("reward", config.reward)
        return pinned.copies if pinned and pinned.changes().changed else self.code and self.code / "reward"

    def verify(self, config: Config) -> list[str]:
        """Refuse every changed file of which the run has no copy, and return a notice for each other change."""
        problems, notices = [], []
        for key, value in [*named(config), ("reward", config.reward)]:
            for pinned in filter(None, [self.get(key, value), self.get(key, value, images=True)]):
                changes = pinned.changes()
                if lost := [path for path in changes.changed if not pinned.is_copied(path)]:
                    problems.append(
                        f"{key}: {listed(lost)} changed since the run was submitted; {_remedy(config, key)}"
                    )
                if kept := [path for path in changes.changed if pinned.is_copied(path)]:
                    notices.append(
                        f"{key}: {listed(kept)} changed since the run was submitted, so the run uses its copy in "
                        f"{pinned.copies}{RENEWAL.get(key, '')}"
                    )
                if unsure := [path for path in changes.rewritten if not pinned.is_copied(path)]:
                    notices.append(
                        f"{key}: {listed(unsure)} been written to or touched since the run was submitted; the size "
                        "and a sample of the content are the same, so the run goes on"
                    )
        if problems:
            raise UserError("\n".join(problems + notices))
        return notices


NONE = Inputs()  # before there is a run
RENEWAL = {
    "reward": "; `resume --refresh-code` takes a new copy",
    "data.eval": "; to take a new copy, give data.eval again to `resume`",
}


def listed(paths: Sequence[Path]) -> str:
    """Return the subject and the auxiliary verb of a sentence about some files, such as `a and 9 more files have`."""
    more = f" and {len(paths) - NAMED_FILES:,} more files" * (len(paths) > NAMED_FILES)
    return f"{', '.join(map(str, paths[:NAMED_FILES]))}{more} {'has' if len(paths) == 1 else 'have'}"


def _remedy(config: Config, key: str) -> str:
    if key not in RENEWAL and not catalog.listed(config.run_dir / "checkpoints"):
        return "`resume` starts the run on the files as they are now"
    return f"restore the original, or fork the run with `submit from={config.name}`{RENEWAL.get(key, '')}"
