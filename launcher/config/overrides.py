"""Reads and merges layers of settings: files that extend each other, and `key=value` arguments."""

import copy
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from launcher import console
from launcher.config import paths, sources
from trainer.config.entries import is_entry
from trainer.core import schema, yamlio
from trainer.core.errors import UserError
from trainer.settings import DATA

Layer = dict[str, Any]

# The values of these keys are text, even when they look like a YAML list or mapping.
TEXT_KEYS = ("name", "runs_dir", "from", "recipe", "reward", "environment", "model.path", "teacher.path")
TEXT_KEYS_OF_DATA = re.compile(
    r"data\.((train|eval)\.[\w-]+\.)?(\w+_column|\w+_template|system_prompt|name|reward|environment)"
)
PATH_KEYS = re.compile(r"data\.(train|eval)(\.[\w-]+\.path)?")
TEXT_SECTIONS = ("cluster.env.", "cluster.sbatch.", "cluster.srun.")


def merge(low: Mapping[str, Any], high: Mapping[str, Any]) -> Layer:
    """Return `low` overridden by `high`.

    Mappings are merged, and any other value is replaced. An empty section (`train:`) changes nothing. The sources of
    the data can also be changed one by one.
    """
    return _merge_into(copy.deepcopy(dict(low)), copy.deepcopy(high))


def _merge_into(low: Layer, high: Mapping[str, Any], prefix: str = "") -> Layer:
    for key, value in high.items():
        if prefix + key in DATA and sources.is_change(low.get(key), value):
            low[key] = sources.changed(prefix + key, low[key], value, _merge_into)
        elif prefix + key in DATA and (value is None or is_entry(value)) and is_entry(low.get(key)):
            low[key] = value  # another source, and not a change to this one
        elif isinstance(low.get(key), dict) and (value is None or isinstance(value, dict)):
            _merge_into(low[key], value or {}, f"{prefix}{key}.")
        else:
            low[key] = value
    return low


def nest(values: Mapping[str, Any]) -> Layer:
    """Expand dotted keys, so that `a.b: 1` becomes `a: {b: 1}`."""
    nested: Layer = {}
    for key, value in values.items():
        first, *rest = key.split(".")
        if len(rest) > yamlio.MAX_DEPTH:
            raise UserError(f"{key:.80}: nests deeper than {yamlio.MAX_DEPTH} levels; check the key")
        for part in reversed(rest):
            value = {part: value}
        if first == "cluster" and first in nested:
            nested[first], value = (_as_section(item) for item in (nested[first], value))
        _merge_into(nested, {first: copy.deepcopy(value)})
    return nested


def _as_section(cluster: Any) -> Any:
    return {"extends": cluster} if isinstance(cluster, str) else cluster


def is_text(key: str) -> bool:
    """Return whether the value of this key in an argument is text, even if it begins with a bracket."""
    return key in TEXT_KEYS or key.startswith(TEXT_SECTIONS) or bool(TEXT_KEYS_OF_DATA.fullmatch(key))


def from_arguments(arguments: Iterable[str]) -> Layer:
    """Parse `key=value` arguments into one nested layer."""
    values: Layer = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not all(key.split(".")):
            guess = f"recipe={argument}" if argument.endswith(paths.SUFFIXES) else "key=value, or a command after `--`"
            raise UserError(f"{argument}: is not a setting; write {guess}")
        value: Any = yamlio.scalar(text)
        if key.startswith(TEXT_SECTIONS):
            value = None if text == "null" else text
        elif PATH_KEYS.fullmatch(key):  # a path or a glob may begin with a bracket too
            value = yamlio.load(text, argument) if text[:1] + text[-1:] in ("[]", "{}") else value
        elif text.startswith(("[", "{")) and not is_text(key):
            value = yamlio.load(text, argument)
        if value is None and not text:  # often a shell variable that is not set
            console.notice(f"{argument} has no value, which unsets it")
        if values.get(key, value) != value:
            console.notice(f"{key} is given more than once; the last value is used")
        values.pop(key, None)  # the order decides between `a.b=1` and `a={b: 2}`
        values[key] = value
    nested = nest(values)
    kept = schema.flatten(nested)
    for key, value in schema.flatten(values).items():
        if any(other.startswith(f"{split}.") for split in DATA if key.startswith(split) for other in values):
            continue  # changes to single sources are folded into the list
        if value is not None and kept.get(key, kept.get(f"{key}.extends")) != value:
            console.notice(f"{key}={value!s:.80} is not used, because a later argument replaces it")
    return nested


def chain(kind: str, key: str, spec: Any, base: Path) -> list[tuple[Path, Layer]]:
    """Return the path and values of the file that `spec` names and of every file that it extends, the base first."""
    files: list[tuple[Path, Layer]] = []
    referrer = None
    while True:
        if not isinstance(spec, str) or not spec:
            raise UserError(f"{key}={'' if spec is None else spec!s:.80}: give one name or file")
        path = paths.find(kind, key, spec, base, referrer)
        if any(path.samefile(seen) for seen, _ in files):
            raise UserError(f"{key}={spec}: leads back to {path}, so the files extend each other; remove one `extends`")
        values = nest(_unrepeated(yamlio.load_file(path), path))
        files.insert(0, (path, values))
        if "extends" not in values:
            return files
        spec, key, base, referrer = values.pop("extends"), f"{path}: extends", path.parent, path


def _unrepeated(values: Layer, path: Path) -> Layer:
    """Return `values` after checking that no key is given twice. `a.b: 1` and `a: {b: 2}` are the same key."""
    keys = Counter(key for name, value in values.items() for key in schema.flatten({name: value}))
    for key in (key for key, count in keys.items() if count > 1):
        raise UserError(f"{path}: `{key}` is given twice; keep one")
    # `a: 1` and `a.b: 2` cannot both hold, except that `cluster` may name the profile whose keys follow.
    for key in keys:
        parts = key.split(".", yamlio.MAX_DEPTH)
        for section in (".".join(parts[:end]) for end in range(1, len(parts))):
            if section != "cluster" and not isinstance(values.get(section) or {}, dict):
                raise UserError(f"{path}: `{section}` is given both a value and the key `{key}`; keep one")
    return values
