"""Reads data sets into checked rows. This package does not import torch."""

from collections.abc import Callable
from pathlib import Path

from trainer.config import BUILTIN, GYM_REWARD, Config, Split
from trainer.config.entries import GYM
from trainer.core.errors import UserError
from trainer.data import generated, remarks, sources
from trainer.data.dataset import Dataset
from trainer.data.remarks import Taken
from trainer.data.rows import COLUMNS, Row, named_columns
from trainer.data.split_rows import SplitRows
from trainer.models import hub

__all__ = ["Dataset", "Row", "Split", "SplitRows", "cache_folder", "notices", "open_sources", "open_split"]

NOTHING = Taken()  # without an environment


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
    """Open the one source of a split, as `open_sources` does."""
    (dataset,) = open_sources(config, split, cache=cache, keep=keep, pinned=pinned).datasets
    return dataset


def open_sources(
    config: Config,
    split: Split,
    *,
    cache: hub.Cache = hub.DEFAULT,
    keep: bool = True,
    pinned: sources.Pinned = sources.UNPINNED,
) -> SplitRows:
    """Open `data.train` or `data.eval` and check every row. With `keep=False`, no cache file is left on the disk."""
    folder = cache_folder(config)

    def opened(view: Config, split: Split) -> Dataset:
        with view.origin.explaining():
            parts = sources.parts(view.data, split, cache, pinned, folder, keep, view.origin.name)
            return Dataset(parts, view.data, split, not config.generates, folder, keep, environment=view.runs_task)

    views = config.sources(split)
    rows = SplitRows(views, [opened(view, split) for view in views])
    for view, dataset in rows.sources:
        _check_named_columns(config, view, dataset, opened)
    return rows


def _check_named_columns(
    config: Config, view: Config, dataset: Dataset, opened: Callable[[Config, Split], Dataset]
) -> None:
    """Refuse a column that is in no file of any source that the same setting names it for."""
    for part, name in named_columns(view.data, not config.generates).items():
        key = f"data.{part}_column"
        owner = view.origin.owners.get(key)
        every = ((other, split) for split in config.splits for other in config.sources(split))
        takers = (opened(other, split) for other, split in every if other.origin.owners.get(key) == owner)
        if part not in dataset.found and not any(part in each.found for each in takers):
            message = f"{key}={name}: no file has such a column; check its spelling, or remove it"
            raise UserError(view.origin.explain(message) if owner else message)


def notices(config: Config, split: Split, dataset: Dataset, own_reward: bool, taken: Taken = NOTHING) -> list[str]:
    """Return all notices from reading a source. Unless the reward is the user's own, it reads no `extra_info`.

    `taken` are the columns that the environment gets.
    """
    scored = config.scores and (split == "eval" or config.algorithm.rewarded)
    reads_all = own_reward or config.reward == GYM_REWARD
    found = [*dataset.notices, *dataset.remarks(scored and reads_all, taken, bool(config.tools))]
    truths = [*COLUMNS["answer"], *COLUMNS["response"], "reward_model", config.data.answer_column or ""]
    read = (scored and config.calls_reward) or any(taken.has(form) for name in truths for form in (name, name.title()))
    if not read and dataset[0].answered and not dataset.where(0).startswith(BUILTIN):
        why = "neither a reward nor the environment gets" if scored else f"{config.algorithm.name} does not use"
        found.append(f"data.{split}: {dataset.where(0)} has a ground truth, which {why}")
    spec = config.data.specs(split)[0]
    if spec.startswith(GYM) and len(dataset) < (wanted := generated.wanted_rows(spec, split)):
        found.append(f"data.{split}: the generator gave only {len(dataset):,} different puzzles, and not {wanted:,}")
    found += remarks.about_settings(config.data) if split == config.splits[0] else ()
    return list(map(config.origin.explain, found))
