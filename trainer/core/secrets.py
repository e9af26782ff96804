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
IDENTIFIER = re.compile(r"[a-z]+\d{0,2}(_[a-z]*\d{0,2})+")  # as in answer_v1
NOT_A_SECRET = re.compile(r"\$|`|(true|false|none|null|empty|bearer|basic)$", re.IGNORECASE)  # as in $(cat FILE)

OPTION = re.compile(r"--[\w-]+")
OVERRIDE = re.compile(r"(\w+(?:\.[\w-]+)+)=(.*)", re.DOTALL)
NAME = re.compile(r"(?<![\w-])(?:--([\w-]+) +|([\w-]+)(=|: +))")
# Its length is bounded, because a long text may have a name every few characters.
WORD = re.compile(r"""'([^']{0,8192})'|"([^"]{0,8192})"|([^\s'";&,\]}]{1,8192})""")
TOKEN_SHAPES = (
    r"(?:hf|ghp)_[A-Za-z0-9]{30,}|github_pat_\w{60,}|AKIA[A-Z0-9]{16}|xoxb-\d{8,}-[\w-]{16,}|nvapi-[\w-]{60,}"
    r"|glpat-[\w-]{20,}|sk-(?:or-v1-)?[A-Za-z0-9]{20,}|sk-(?:proj|ant|svcacct|admin)-(?=[a-z0-9_-]*[A-Z])[\w-]{40,}"
)
UNMISTAKABLE = re.compile(rf"://[^/\s:@]*:([^/\s@]+)@|\bBearer +([\w.~+/=-]{{8,}})|(?<![\w/-])({TOKEN_SHAPES})")

_known: set[str] = set()
_plain_words: set[str] = set()  # secrets such as `test`, which are masked only beside their names


def find(values: Any) -> set[str]:
    """Return the secrets in settings, variables or arguments: known by their names, or by how they are written."""
    found: set[str] = set()
    _map(values, lambda name, value: found.update(_in_value(name, value)))
    return found


def masked(values: Any, *, surely: bool = False) -> Any:
    """Return a copy of some settings or arguments in which each secret is replaced by the mask.

    With `surely`, a value is left as it is if only a weak name makes it a secret.
    """

    def change(name: str, value: Any) -> Any:
        return _without(own, str(value)) if (own := set(_in_value(name, value, surely))) else value

    return _map(values, change)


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


def _snake(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name).lower()


def _is_secret(name: str, value: str, surely: bool) -> bool:
    if len(value) < MIN_CHARACTERS or value.startswith("--") or NOT_A_SECRET.match(value):
        return False
    if STRONG.search(snake := _snake(name)):
        return True
    if not WEAK.search(snake) or (surely and name.rpartition(".")[2].lower() != "token"):
        return False
    return name.isupper() or not (ORDINARY.fullmatch(value) or IDENTIFIER.fullmatch(value))


def _in_value(name: str, value: Any, surely: bool = False) -> Iterator[str]:
    if isinstance(value, str | int) and _is_secret(name, str(value), surely):
        yield str(value)
    elif isinstance(value, str) and (override := OVERRIDE.fullmatch(value)):
        yield from _in_value(override[1], override[2], surely)
    elif isinstance(value, str):
        for match in NAME.finditer(value):
            key = match[1] or match[2]
            is_prose = (match[3] or "").startswith(":") and key.isalpha()  # as in `the key: 12ab`
            may_be = STRONG.search(snake := _snake(key)) or (WEAK.search(snake) and not is_prose)
            word = may_be and WORD.match(value, match.end())
            if word and _is_secret(key, text := "".join(word.groups("")), surely):
                yield text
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
