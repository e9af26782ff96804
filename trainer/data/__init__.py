"""Reads data sets into checked rows. This package does not import torch."""

from pathlib import Path
from typing import Literal

from trainer.config import BUILTIN, Config
from trainer.core.errors import UserError
from trainer.data import remarks, sources
from trainer.data.dataset import Dataset
from trainer.data.remarks import Taken
from trainer.data.rows import COLUMNS, Row, named_columns
from trainer.models import hub

__all__ = ["Dataset", "Row", "Split", "cache_folder", "notices", "open_split", "used_splits"]

Split = Literal["train", "eval"]
NOTHING = Taken()  # without an environment


def used_splits(config: Config) -> list[Split]:
    """Return the splits that the run reads."""
    wanted: dict[Split, bool] = {"train": not config.eval.only, "eval": config.evaluates}
    return [split for split in wanted if wanted[split]]


def cache_folder(config: Config) -> Path:
    """Return the folder of the row cache. Every node sees it, and the leading dot keeps it apart from run names."""
    return Path(config.runs_dir) / ".data"


def open_split(
    config: Config,
    split: Split,
    *,
    cache: hub.Cache = hub.DEFAULT,
    keep: bool = True,
    pinned: sources.Pinned = sources.UNPINNED,
) -> Dataset:
    """Open `data.train` or `data.eval` and check every row. With `keep=False`, no cache file is left on the disk."""
    data, conversations = config.data, not config.generates

    def opened(split: Split) -> Dataset:
        parts, folder = sources.parts(data, split, cache, pinned), cache_folder(config)
        return Dataset(parts, data, split, conversations, folder, keep, environment=bool(config.environment))

    dataset = opened(split)
    for part, name in named_columns(data, conversations).items():
        others = (opened(other) for other in used_splits(config) if other != split)
        if part not in dataset.found and not any(part in other.found for other in others):
            raise UserError(f"data.{part}_column={name}: no file has such a column; check its spelling, or remove it")
    return dataset


def notices(config: Config, split: Split, dataset: Dataset, own_reward: bool, taken: Taken = NOTHING) -> list[str]:
    """Return all notices from reading a split. Unless the reward is the user's own, it reads no `extra_info`.

    `taken` are the columns that the environment gets.
    """
    scored = config.scores and (split == "eval" or config.algorithm.rewarded)
    found = [*dataset.notices, *dataset.remarks(scored and own_reward, taken, bool(config.tools))]
    truths = [*COLUMNS["answer"], *COLUMNS["response"], "reward_model", config.data.answer_column or ""]
    read = (scored and config.calls_reward) or any(taken.has(form) for name in truths for form in (name, name.title()))
    if not read and dataset[0].answered and not dataset.where(0).startswith(BUILTIN):
        why = "neither a reward nor the environment gets" if scored else f"{config.algorithm.name} does not use"
        found.append(f"data.{split}: {dataset.where(0)} has a ground truth, which {why}")
    return found + (list(remarks.about_settings(config.data)) if split == used_splits(config)[0] else [])
