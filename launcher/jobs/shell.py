"""Quotes text for the batch script."""

import shlex
from typing import Any

from launcher.config.profiles import VARIABLE


class Shell(str):
    """Text that is already shell code, and is written out without quoting."""


def quote(value: Any) -> str:
    """Return `value` as one shell word, or a list as one word for each item."""
    if isinstance(value, Shell):
        return value
    if isinstance(value, list | tuple):
        return " ".join(map(quote, value))
    return shlex.quote(str(value))


def expanded(text: str, setting: str) -> Shell:
    """Quote `text` except for its variables. If one is not set, the shell stops with a message that names `setting`."""
    words = []
    for index, part in enumerate(VARIABLE.split(text)):
        if index % 2:
            words.append(f'"${{{part.strip("${}")}:?is not set in the job, but {setting} uses it}}"')
        elif part:
            words.append(quote(part))
    return Shell("".join(words))
