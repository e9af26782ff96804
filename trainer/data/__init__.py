"""Rows in. Opening and checking a data set imports no torch."""

from pathlib import Path
from typing import Literal

from trainer.config import Config
from trainer.core.errors import UserError
from trainer.data import sources
from trainer.data.dataset import Dataset
from trainer.data.rows import Row, named_columns
from trainer.models import hub

__all__ = ["Dataset", "Row", "Split", "copies", "open_split", "used_splits"]

Split = Literal["train", "eval"]


def used_splits(config: Config) -> list[Split]:
    wanted: dict[Split, bool] = {"train": not config.eval.only, "eval": config.evaluates}
    return [split for split in wanted if wanted[split]]


def copies(config: Config) -> Path:
    """Where the indexed copies lie. Every node sees it, and no run's name begins with a dot."""
    return Path(config.runs_dir) / ".data"


def open_split(config: Config, split: Split, *, cache: hub.Cache = hub.DEFAULT, keep: bool = True) -> Dataset:
    """Open `data.train` or `data.eval`, having checked every row. Unless `keep`, nothing is left on the disk."""
    data, whole = config.data, not config.generates

    def opened(split: Split) -> Dataset:
        return Dataset(sources.parts(data, split, cache), data, split, whole, copies(config), keep)

    dataset = opened(split)
    for part, name in named_columns(data, whole).items():
        others = (opened(other) for other in used_splits(config) if other != split)
        if part not in dataset.found and not any(part in other.found for other in others):
            raise UserError(f"data.{part}_column={name}: no file has such a column; check its spelling, or drop it")
    return dataset
