"""Messages for the user. They go to stderr, so that stdout holds only what was asked for."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any, TextIO, cast

from trainer.core import secrets

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    """Escape control characters, so that text from a job cannot control the terminal."""
    return CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def say(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def notice(text: str) -> None:
    say(f"notice: {text}")


class _Masked:
    """A text stream that passes everything on to another, without the secrets that this process has learned."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return self._stream.write(secrets.mask(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def masking_secrets() -> Iterator[None]:
    """Keep secrets out of everything that is printed inside the block."""
    with (
        contextlib.redirect_stdout(cast(TextIO, _Masked(sys.stdout))),
        contextlib.redirect_stderr(cast(TextIO, _Masked(sys.stderr))),
    ):
        yield
