"""The files in `samples/`, which show what the policy has written."""

import enum
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainer.core import files, secrets

FOLDER = "samples"
FILE_NAME = re.compile(r"(?P<kind>train|eval)-(?P<step>\d+)(?:\.round-(?P<round>\d+)\.rank-\d+)?\.jsonl")

Record = dict[str, Any]  # a line of such a file


class End(enum.StrEnum):
    """Why a response or an episode ended."""

    STOP = "stop"  # the policy ended its reply, and called no tool
    LENGTH = "length"  # its reply reached `rollout.max_new_tokens`
    DONE = "done"  # the environment ended it
    TRUNCATED = "truncated"  # the environment's own limit ended it
    MAX_TURNS = "max_turns"
    MAX_EPISODE_TOKENS = "max_episode_tokens"
    FAILED = "failed"  # the environment failed, in every try


def path(run_dir: Path, kind: str, step: int, part: tuple[int, int] | None = None) -> Path:
    """Return the file of a step or an evaluation. With `log.samples=all`, `part` is a round and a rank."""
    suffix = f".round-{part[0]:02}.rank-{part[1]:05}" if part else ""
    return run_dir / FOLDER / f"{kind}-{step:06}{suffix}.jsonl"


def write(file: Path, records: Iterable[Record]) -> None:
    lines = (json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records)
    files.write_atomic(file, secrets.mask("".join(lines)))
