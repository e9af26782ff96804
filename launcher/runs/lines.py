"""Reads the lines of a run's files in bounded memory, however long a line or the file is."""

import os
from collections.abc import Iterator
from typing import IO, NamedTuple

BLOCK_BYTES = 1 << 16


class Line(NamedTuple):
    """A line without its line break."""

    text: bytes
    cut: bool  # `text` is only its beginning
    finished: bool  # false for a last line that has no line break yet


def read(stream: IO[bytes], limit: int) -> Iterator[Line]:
    """Yield the first `limit` bytes of each line. When a line is yielded, the stream is at its end."""
    while piece := stream.readline(limit + 1):
        text = piece.removesuffix(b"\n")
        while len(text) > limit and piece and not piece.endswith(b"\n"):
            piece = stream.readline(BLOCK_BYTES)
        yield Line(text[:limit], len(text) > limit, piece.endswith(b"\n"))


def starts_from_end(stream: IO[bytes], size: int) -> Iterator[int]:
    """Yield the offset of each line in the first `size` bytes, the last line first. Only what is needed is read."""
    end = size - 1  # a line break at the very end starts no line
    while end > 0:
        start = max(end - BLOCK_BYTES, 0)
        block = os.pread(stream.fileno(), end - start, start)
        position = len(block)
        while (position := block.rfind(b"\n", 0, position)) >= 0:
            yield start + position + 1
        end = start
    if size:
        yield 0
