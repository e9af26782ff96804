"""The interface of an experiment tracker's client, and what it is told about the run."""

import abc
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from trainer.config import Config
from trainer.config.log import Log
from trainer.core import files, secrets
from trainer.records import samples
from trainer.tracking.base import Ending

ID_FILE = "tracker-id"
TABLE_ROWS = 16
TABLE_COLUMNS = ("data_source", "prompt", "response", "ground_truth", "reward", "advantage", "length", "end", "error")
CELL_CHARACTERS = 20_000


@dataclass(frozen=True)
class Description:
    """A run, as plain values that can be sent to another process."""

    folder: str
    name: str
    job_type: str  # `train` or `eval`
    final_step: int
    settings: dict[str, Any]  # without secrets

    @classmethod
    def of(cls, config: Config, folder: Path, ranks: int | None) -> Self:
        settings = config.model_dump(mode="json", include=set(Config.model_fields)) | ({"gpus": ranks} if ranks else {})
        job_type = "eval" if config.eval.only else "train"
        return cls(str(folder.absolute()), config.name, job_type, config.train.steps, _masked(secrets.masked(settings)))

    def tracker_id(self) -> str:
        """Return the id by which every attempt finds the tracker's run. It is random, and drawn at the first call."""
        path = Path(self.folder, ID_FILE)
        if not (known := files.read_text(path).strip()):
            files.write_atomic(path, os.urandom(10).hex() + "\n", replace=path.exists())
        return known or path.read_text().strip()


def _masked(value: Any) -> Any:
    """Return settings without the secrets of this process's environment, whatever keys they are under."""
    if isinstance(value, dict):
        return {key: _masked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item) for item in value]
    return secrets.mask(value) if isinstance(value, str) else value


@dataclass(frozen=True)
class Step:
    """A row of `metrics.jsonl`."""

    number: int
    time: float
    metrics: dict[str, float]  # only the finite ones
    sample_files: dict[str, Path] = field(default_factory=dict)  # by kind, if the step's samples are to be shown

    def tables(self) -> dict[str, list[list[Any]]]:
        """Return some samples of each kind, as rows with the columns `TABLE_COLUMNS`."""
        tables = {}
        for kind, path in self.sample_files.items():
            records = files.read_rows(path)[:TABLE_ROWS]
            tables[kind] = [[_cell(record, column) for column in TABLE_COLUMNS] for record in records]
        return {kind: rows for kind, rows in tables.items() if rows}


def _cell(record: samples.Record, column: str) -> Any:
    """Return a number or text. A column of a table must have one type, which ground truths and prompts need not."""
    value = record.get(column)
    if column in ("reward", "advantage", "length"):
        return value if files.is_number(value) else None
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text[:CELL_CHARACTERS]


class Destination(abc.ABC):
    """A tracker's run, which the constructor finds or creates. Any method may fail or block."""

    place: str  # where the user finds the run
    problem = ""  # one that the user should know of, although the metrics arrive

    @abc.abstractmethod
    def __init__(self, run: Description, log: Log) -> None: ...

    @abc.abstractmethod
    def send(self, steps: Sequence[Step]) -> None:
        """Send those of `steps` that the tracker lacks.

        The first call has the run's whole history. Later calls have the steps that are new, which may be none.
        """

    @abc.abstractmethod
    def finish(self, ending: Ending) -> None:
        """Record how the attempt has ended, and return once the tracker has everything."""
