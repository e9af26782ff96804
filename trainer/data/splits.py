"""Tells from the names of files which split they belong to."""

import re

WORDS = {"train": ("train", "training"), "eval": ("test", "validation", "valid", "val", "eval", "dev")}
SHARD = re.compile(r"-(\d{5})-of-(\d{5})[^/]*$")


def named_in(path: str) -> str | None:
    """The last split word of a relative path, so that `train_data/test.jsonl` is for testing."""
    found = [word for word in re.findall(r"[a-z]+", path.lower()) if word in (*WORDS["train"], *WORDS["eval"])]
    return found[-1] if found else None
