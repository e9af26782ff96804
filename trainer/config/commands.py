"""How the command of an agent or of a service is written. No shell runs either."""

import os
import re
import shlex
from collections.abc import Sequence

PORT = "{port}"
PYTHONS = ("python", "python3")  # as a command's program, these mean the job's
SCRIPTS = (".py", ".sh", ".js", ".mjs", ".ts")  # the files of a command that a run keeps a copy of
CONTINUATION = re.compile(r"\\\n|(?<=\s)\\\s")  # YAML may have folded the line break after the backslash
OPERATOR = re.compile(r"&&|\|\|?|&|[12&]?>>?([\w/.&~]\S*)?|[\w/.~-]+;")
VARIABLE = re.compile(r"(?:^|[=:])(\$\{?[A-Z_][A-Z0-9_]*\}?)(?=$|[/:])")
TAKES_CODE = re.compile(r"-[a-z]*c")  # as in `bash -lc` and `python -c`


def split(line: str) -> list[str]:
    """Return the words of a command that is written as one text."""
    try:
        return shlex.split(CONTINUATION.sub(" ", line))
    except ValueError as error:
        raise ValueError(f"cannot be split into words ({str(error).lower()}); write it as a list") from None


def with_home(word: str) -> str:
    """Expand the `~` of a path, which may be an option's value."""
    return re.sub(r"^(--?[\w-]+=)?(~/)", lambda found: (found[1] or "") + os.path.expanduser(found[2]), word)  # noqa: PTH111


def is_code(words: Sequence[object], place: int) -> bool:
    """Return whether a word is a line for a shell or another interpreter."""
    word = str(words[place])
    return "\n" in word or (place > 0 and " " in word and bool(TAKES_CODE.fullmatch(str(words[place - 1]))))


def is_script(words: Sequence[object], place: int) -> bool:
    word = words[place]
    named = isinstance(word, str) and word.endswith(SCRIPTS) and not word.startswith("-") and "://" not in word
    return named and not is_code(words, place)


def scripts(words: Sequence[str]) -> list[str]:
    """Return the words of a command that name scripts."""
    return [word for place, word in enumerate(words) if is_script(words, place)]


def without_shell(words: list[str]) -> list[str]:
    """Return a command with `~` expanded. Raise ValueError for whatever else would need a shell."""
    if not words[0]:
        raise ValueError("must begin with a program")
    if re.match(r"\w+=", words[0]):
        name = words[0].partition("=")[0]
        raise ValueError(f"is not run by a shell, so `{name}=...` would be the program; put `env` before it")
    for word in (word for place, word in enumerate(words) if not is_code(words, place)):
        if OPERATOR.fullmatch(word):
            raise ValueError(f"is not run by a shell, so `{word}` would be an argument; write [bash, -c, 'COMMAND']")
        if found := VARIABLE.search(word):
            remedy = f"write {PORT}" if found[1].strip("${}") == "PORT" else "write [bash, -c, 'COMMAND']"
            raise ValueError(f"is not run by a shell, so `{found[1]}` would be passed as it is; {remedy}")
    return [with_home(word) for word in words]
