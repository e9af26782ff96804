"""Reads and mends the `.wandb` files of offline runs, for which W&B's client has no reader in Python."""

import json
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from wandb.proto.wandb_internal_pb2 import Record

# After a header, the file has LevelDB's log format: blocks, which hold the parts of records.
HEADER_BYTES, BLOCK_BYTES = 7, 32768
PART = struct.Struct("<IHB")  # a checksum, the size of the data that follows, and the kind
WHOLE, LAST = 1, 4


def history(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the rows of metrics in a file, as far as it is complete."""
    for record, _ in _records(path):
        if items := record.history.item:
            yield {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def mend(path: Path) -> None:
    """Cut off a record that a kill has left incomplete. `wandb sync` would stop there, and skip the later attempts."""
    end = max((end for _, end in _records(path)), default=0)
    if end < path.stat().st_size:
        os.truncate(path, end)


def _records(path: Path) -> Iterator[tuple[Record, int]]:
    """Yield each complete record, with the position at which it ends."""
    data, position, pending = path.read_bytes(), HEADER_BYTES, b""
    while position + PART.size <= len(data):
        if 0 < (left := -position % BLOCK_BYTES) < PART.size:  # padding
            position += left
            continue
        _, size, kind = PART.unpack_from(data, position)
        start, position = position + PART.size, position + PART.size + size
        pending += data[start:position]
        if kind in (WHOLE, LAST) and position <= len(data):
            try:
                record, pending = Record.FromString(pending), b""
            except DecodeError:
                return
            yield record, position
