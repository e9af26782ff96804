"""Recognises secrets in settings and variables, and keeps them out of what is printed or stored for others to read."""

import html
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

MASK = "***"
MIN_CHARACTERS = 4
LONG_CHARACTERS = 12  # a text this long does not occur by chance

# A name that ends like this always holds a secret.
STRONG = re.compile(
    r"(^|_)(secret|password|passwd|passphrase|credentials?|authorization|auth|cookie|webhook(_url)?"
    r"|(api|access|private|secret|license)_?keys?|(hf|hub|api|access|auth|bearer|session|bot)_?token)(_?\d*|_id)$"
)
# One like this may also be `stop_token` or `answer_key`, so its value decides, unless it is a variable's name.
WEAK = re.compile(r"(^|_)(keys?|token|pass|pat)_?\d*$")
ORDINARY = re.compile(r"[a-z_. ]+|[A-Z]?[a-z]+|-?[\d.]{1,7}|[<\[].*[>\]]|\W*", re.DOTALL)
NOT_A_SECRET = re.compile(r"\$|`|(true|false|none|null|bearer|basic)$", re.IGNORECASE)  # as in $(cat FILE)

OPTION = re.compile(r"--[\w-]+")
OVERRIDE = re.compile(r"(\w+(?:\.[\w-]+)+)=(.*)", re.DOTALL)
WORD = r"""(?:'([^']*)'|"([^"]*)"|([^\s'";&,\]}]+))"""
NAMED = re.compile(rf"(?<![\w-])(?=--([\w-]+) +{WORD}|([\w-]+)(?:=|: +){WORD})")
UNMISTAKABLE = re.compile(
    r"://[^/\s:@]*:([^/\s@]+)@|\bBearer +([\w.~+/=-]{8,})"
    r"|\b((?:hf_|ghp_|github_pat_)\w{20,}|(?:sk|xoxb|nvapi|glpat)-[\w-]{16,}|AKIA[A-Z0-9]{16})"
)

_known: set[str] = set()
_plain_words: set[str] = set()  # secrets such as `test`, which are masked only beside their names


def find(values: Any) -> set[str]:
    """Return the secrets in settings, variables or arguments: known by their names, or by how they are written."""
    found: set[str] = set()
    _map(values, lambda name, value: found.update(_in_value(name, value)))
    return found


def masked(values: Any) -> Any:
    """Return a copy of some settings or arguments in which each secret is replaced by the mask."""
    return _map(
        values, lambda name, value: _without(own, str(value)) if (own := set(_in_value(name, value))) else value
    )


def learn(values: Any) -> None:
    """Make `mask` hide the secrets in some settings, variables or arguments, for the rest of this process."""
    for secret in find(values):
        if ORDINARY.fullmatch(secret) and len(secret) < LONG_CHARACTERS:
            _plain_words.add(secret)
        else:  # a shell script, a JSON file and a page each quote some characters in their own way
            _known.update((secret, secret.replace("'", "'\"'\"'"), json.dumps(secret)[1:-1], html.escape(secret)))


def mask(text: str) -> str:
    """Return `text` without the secrets that `learn` has seen."""
    if any(word in text for word in _plain_words):
        text = "".join(_without(find(line) & _plain_words, line) for line in text.splitlines(keepends=True))
    return _without(_known, text)


def _is_secret(name: str, value: str) -> bool:
    snake = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name).lower()
    if len(value) < MIN_CHARACTERS or value.startswith("--") or NOT_A_SECRET.match(value):
        return False
    return bool(STRONG.search(snake) or (WEAK.search(snake) and (name.isupper() or not ORDINARY.fullmatch(value))))


def _in_value(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, str | int) and _is_secret(name, str(value)):
        yield str(value)
    elif isinstance(value, str) and (override := OVERRIDE.fullmatch(value)):
        yield from _in_value(*override.groups())
    elif isinstance(value, str):
        for match in NAMED.finditer(value):
            key, *text = filter(None, match.groups())
            is_prose = f"{key}: " in value and key.isalpha() and not STRONG.search(key.lower())  # as in `the key: 12ab`
            if text and _is_secret(key, text[0]) and not is_prose:
                yield text[0]
        for match in UNMISTAKABLE.finditer(value):
            yield from (text for text in match.groups() if text and not NOT_A_SECRET.match(text))


def _map(value: Any, change: Callable[[str, Any], Any], name: str = "") -> Any:
    """Apply `change` to each plain value in nested mappings and lists, with the key or the option that names it."""
    if isinstance(value, Mapping):
        return {key: _map(item, change, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        options = [word if isinstance(word, str) and OPTION.fullmatch(word) else name for word in ("", *value)]
        return [_map(item, change, option) for item, option in zip(value, options, strict=False)]
    return change(name, value)


def _without(secrets: Iterable[str], text: str) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text
