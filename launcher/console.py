"""Messages for the user. They go to stderr, so that stdout holds only what was asked for."""

import re
import sys

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    """Escape control characters, so that text from a job cannot control the terminal."""
    return CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def say(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def notice(text: str) -> None:
    say(f"notice: {text}")
