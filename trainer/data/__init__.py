"""Prompts in. Opening and checking a data set imports no torch."""

from typing import Literal

from trainer.config import BUILTIN
from trainer.data import builtin
from trainer.data.jsonl import JsonLines
from trainer.data.rows import Dataset, Row

__all__ = ["Dataset", "Row", "open_dataset"]


def open_dataset(spec: str, split: Literal["train", "eval"]) -> Dataset:
    """Open `data.train` or `data.eval`, having checked every row."""
    return builtin.Task(spec, split) if spec.startswith(BUILTIN) else JsonLines(spec, split)
