"""The record of one submission of a suite or sweep. It is stored beside the runs, so any later shell can read it."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter

from launcher import console
from launcher.commands.suite.cases import Published
from launcher.config import paths
from launcher.runs import Run, registry
from trainer.core import files, secrets
from trainer.core.errors import UserError
from trainer.settings import absolute

FORMAT = 1
SUFFIX = ".suite.json"


@dataclass
class Member:
    """One run of a submission, with its reruns. The field names are keys of the stored record."""

    label: str
    published: dict[str, Any] | None = None  # for the profile that was used
    compared: bool = False  # whether the suite has a published speed for it on any profile
    folders: list[str] = field(default_factory=list)  # the first run, then each rerun

    @property
    def run(self) -> Run | None:
        run = registry.current(Run(Path(self.folders[-1]))) if self.folders else None
        return run if run and run.exists() else None


@dataclass
class Record:
    """One submission of a suite or sweep. The field names, except `path`, are keys of the stored record."""

    name: str
    workdir: str
    arguments: list[str]
    file: str | None = None  # None for a sweep
    sweeps: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)
    members: list[Member] = field(default_factory=list)
    path: Path = Path()

    def set_folder(self, folder: Path) -> None:
        """Choose the record's path in `folder`, and check that it is free."""
        self.path = folder / f"{self.name}{SUFFIX}"
        if self.path.exists():
            raise UserError(f"name={self.name}: {self.path} exists; choose another name, or use --show or --rerun")

    def create(self) -> None:
        """Write the record for the first time, and add it to the user's index."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.save()
        try:
            _index().parent.mkdir(parents=True, exist_ok=True)
            files.append_line(_index(), json.dumps({"version": FORMAT, "file": self.file, "record": str(self.path)}))
        except OSError as error:
            console.notice(f"{_index()} cannot be written ({error.strerror}), so refer to this suite as {self.path}")

    def save(self) -> None:
        stored = {key: value for key, value in asdict(self).items() if key != "path"}
        files.write_json(self.path, {"version": FORMAT} | stored, private=bool(secrets.find(stored)))

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            values = files.read_json(path)
            if (version := values.pop("version")) != FORMAT:
                raise UserError(f"{path}: has format {version}, from a later slurm-rl; upgrade to read it")
            record = TypeAdapter(cls).validate_python(values | {"members": values["members"], "path": path})
            for member in record.members:
                if member.published:
                    member.published = Published.model_validate(member.published).model_dump()
            return record
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise UserError(f"{path}: is damaged; restore it, or submit the suite again") from None

    @classmethod
    def find(cls, spec: str) -> Self:
        """Return the record with this file or name, or else the latest one of the suite with this file or name."""
        path = absolute(spec, Path.cwd())
        for own in [path] * spec.endswith(SUFFIX) + [absolute(f"runs/{spec}{SUFFIX}", Path.cwd())]:
            if os.path.isfile(own):  # noqa: PTH113 - false, and no error, for a name that is too long
                return cls.read(Path(own))
        for row in files.last_rows(_index()):
            record, file = Path(str(row.get("record"))), str(row.get("file") or "")
            matches = record.name == spec + SUFFIX or (file and (file == path or Path(file).stem == spec))
            if matches and os.path.isfile(record):  # noqa: PTH113
                return cls.read(record)
        raise UserError(f"{spec}: you have submitted no suite or sweep of that name; submit it, or give its *{SUFFIX}")


def _index() -> Path:
    return paths.state_home() / "suites.jsonl"
