"""The inputs that a run pinned when it was submitted, so that every attempt trains on the same ones.

A run without `inputs/` reads the original files. That is so for one from release 0.1.0, or one started by `torchrun`.
"""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from trainer.config import Config
from trainer.config.services import Service
from trainer.core.attempt import Attempt
from trainer.core.errors import UserError
from trainer.core.pinned import Pinned
from trainer.data import sources
from trainer.environments.specs import Source
from trainer.records import catalog, service_code, user_code
from trainer.records.reward_files import RewardFiles
from trainer.records.user_code import CodeFolder

NAMED_FILES = 3  # in a message


def named(config: Config) -> Iterator[tuple[str, str]]:
    """Yield the key and the value of each setting that names an input other than the user's code."""
    yield "model.path", config.model.path
    if config.teacher_model:
        yield "teacher.path", config.teacher_model.path
    if config.data.chat_template:
        yield "data.chat_template", config.data.chat_template
    for split in config.splits:
        yield from ((f"data.{split}", spec) for spec in dict.fromkeys(config.data.specs(split)))


@dataclass(frozen=True)
class Inputs:
    """What the run in `run_dir` has pinned, apart from the settings in `renewed`, which are to be pinned anew.

    The methods about a reward or an environment take the view of one source.
    """

    run_dir: Path | None = None
    code: Path | None = None  # the run's copy of the code, `code/N`
    renewed: Collection[str] = ()

    @classmethod
    def of(cls, config: Config, attempt: Attempt) -> Self:
        return cls(config.run_dir, attempt.reward_snapshot and attempt.reward_snapshot.parent)

    def folder(self, key: str, value: str, images: bool = False) -> Path | None:
        """Return the folder for the files that a setting names, or for the images that its rows name."""
        name = f"{key}-{hashlib.sha256(value.encode(errors='replace')).hexdigest()[:12]}{'-images' * images}"
        return self.run_dir and self.run_dir / "inputs" / name

    def get(self, key: str, value: str, images: bool = False) -> Pinned | None:
        folder = self.folder(key, value, images)
        return Pinned.read(folder) if folder and key not in self.renewed else None

    def data_files(self, config: Config) -> sources.Pinned:
        """Return the files that each value of `data.train` and `data.eval` stood for, and where to read them."""
        specs = [(split, spec) for split in config.splits for spec in config.data.specs(split)]
        found = {(split, spec): self.get(f"data.{split}", spec) for split, spec in specs}
        return {(split, spec): pinned.locations for (split, spec), pinned in found.items() if pinned}

    def with_template[C: Config](self, config: C) -> C:
        """Return the settings with `data.chat_template` naming the run's copy, to render rows with."""
        data = config.data
        if not (data.chat_template and (pinned := self.get("data.chat_template", data.chat_template))):
            return config
        copy = pinned.locations.get(Path(data.chat_template), pinned.copies)  # a file, or a tokenizer's folder
        return config.model_copy(update={"data": data.model_copy(update={"chat_template": str(copy)})})

    def files_of(self, folder: CodeFolder) -> RewardFiles | None:
        """Return the pinned files that the code in a folder names."""
        pinned = self._pinned_beside(folder)
        return RewardFiles(pinned) if pinned else None

    def reward_folder(self, config: Config) -> Path | None:
        """Return the folder to load the reward from: the stand-in for its own, if the original files have changed."""
        folder = user_code.of_reward(config)
        return (folder and self._stand_in(folder)) or (self.code and self.code / (folder.name if folder else "reward"))

    def reward_kwargs(self, config: Config) -> dict[str, Any]:
        """Return `reward_kwargs`, with paths that lead to the run's copies if the original files have changed."""
        return self._redirected(user_code.of_reward(config), config.reward_kwargs)

    def source(self, config: Config) -> Source:
        """Return the mapping from each file of the environment and the tools to the copy that is to be loaded."""
        return self._source(user_code.of_episodes(config))

    def algorithm[C: Config](self, config: C) -> tuple[C, Source]:
        """Return for the user's loss and advantage function what `with_environment_kwargs` and `source` do."""
        named = list(user_code.of_algorithm(config))
        arguments = {f"{each.folder.key}_kwargs": self._redirected(each.folder, dict(each.arguments)) for each in named}
        redirected = config.model_copy(update={"algorithm": config.algorithm.model_copy(update=arguments)})
        return redirected, self._source([each.folder for each in named])

    def with_environment_kwargs[C: Config](self, config: C) -> C:
        """Return the settings with `environment_kwargs` redirected as `reward_kwargs` are."""
        folder = user_code.of_episodes(config)[0] if config.environment else None
        return config.model_copy(update={"environment_kwargs": self._redirected(folder, config.environment_kwargs)})

    def service(self, service: Service) -> tuple[Path, Service]:
        """Return the folder in which to start a service, and its settings. Both lead to the copies of changed files."""
        home, command = user_code.of_service_folder(Path(service.folder)), list(service.command)
        for word, file in service_code.outside(service).items():
            folder = self._stand_in(user_code.of_service_folder(file.parent)) or file.parent
            command[command.index(word)] = str(folder / file.name)
        changes = self._redirected(home, {"command": command, "env": service.env})
        parts = service_code.words(service)
        moved = dict(zip(parts, self._redirected(home, {"parts": parts})["parts"], strict=True))
        changes["command"] = [
            service_code.PART.sub(lambda part: moved.get(part[0], part[0]), word) for word in changes["command"]
        ]
        return self._stand_in(home) or home.original, service.model_copy(update=changes)

    def _source(self, folders: Sequence[CodeFolder]) -> Source:
        copies = {
            folder.original: self._stand_in(folder) or self.code / folder.name
            for folder in folders
            if self.code and folder.key not in self.renewed and (self.code / folder.name).is_dir()
        }
        return lambda file: copies.get(file.parent, file.parent) / file.name

    def _pinned_beside(self, folder: CodeFolder) -> Pinned | None:
        return Pinned.read(self.code / folder.files_name) if self.code and folder.key not in self.renewed else None

    def _stand_in(self, folder: CodeFolder) -> Path | None:
        pinned = self._pinned_beside(folder)
        return pinned.copy_of(folder.original) if pinned and RewardFiles(pinned).in_use() else None

    def _redirected(self, folder: CodeFolder | None, arguments: dict[str, Any]) -> dict[str, Any]:
        files = self.files_of(folder) if folder else None
        return dict(files.redirected(arguments) if files and files.in_use() else arguments)

    def verify(self, config: Config) -> list[str]:
        """Refuse every change that the run would see, unless it may not read the file. Return a notice for the rest."""
        problems, notices = [], []
        every = [(key, [self.get(key, value), self.get(key, value, images=True)]) for key, value in named(config)]
        every += [(folder.key, [self._pinned_beside(folder)]) for folder in user_code.folders(config)]
        for key, found in every:
            for pinned in filter(None, found):
                reward = RewardFiles(pinned) if key in user_code.KEYS else None
                reader = {"tools": "a tool", "services": "a service"}.get(key, f"the {key}")
                changes, is_hidden = (reward or pinned).changes(), reward.hides if reward else pinned.is_copied
                seen = [path for path in changes.changed if not is_hidden(path)]
                if lost := [path for path in seen if not (reward and reward.is_guess(path))]:
                    problems.append(
                        f"{key}: {listed(lost)} changed since the run was submitted; {_remedy(config, key)}"
                    )
                if guessed := [path for path in seen if reward and reward.is_guess(path)]:
                    notices.append(
                        f"{key}: {listed(guessed)} changed since the run was submitted; {reader} may not read such "
                        "a file, so the run goes on, but if it does then it sees the change"
                    )
                if kept := [path for path in changes.changed if is_hidden(path)]:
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
    **dict.fromkeys(user_code.KEYS, "; `resume --refresh-code` takes a new copy"),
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
