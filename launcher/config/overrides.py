"""Reads and merges layers of settings: files that extend each other, and `key=value` arguments."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from launcher import console
from launcher.config import paths
from trainer.core import schema, yamlio
from trainer.core.errors import UserError

Layer = dict[str, Any]

# The values of these keys are text, even when they look like a YAML list or mapping.
TEXT_KEYS = ("name", "runs_dir", "from", "recipe", "reward", "model.path", "teacher.path")
TEXT_KEYS_OF_DATA = re.compile(r"data\.(\w+_column|\w+_template|system_prompt)")
TEXT_SECTIONS = ("cluster.env.", "cluster.sbatch.", "cluster.srun.")


def merge(low: Mapping[str, Any], high: Mapping[str, Any]) -> Layer:
    """Return `low` overridden by `high`.

    Mappings are merged, and any other value is replaced. An empty section (`train:`) changes nothing.
    """
    merged = dict(low)
    for key, value in high.items():
        if isinstance(merged.get(key), dict) and (value is None or isinstance(value, dict)):
            merged[key] = merge(merged[key], value or {})
        else:
            merged[key] = value
    return merged


def nest(values: Mapping[str, Any]) -> Layer:
    """Expand dotted keys, so that `a.b: 1` becomes `a: {b: 1}`."""
    nested: Layer = {}
    for key, value in values.items():
        first, *rest = key.split(".")
        for part in reversed(rest):
            value = {part: value}
        if first == "cluster" and first in nested:
            nested[first], value = (_as_section(item) for item in (nested[first], value))
        nested = merge(nested, {first: value})
    return nested


def _as_section(cluster: Any) -> Any:
    return {"extends": cluster} if isinstance(cluster, str) else cluster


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
        elif key in ("data.train", "data.eval"):  # a path or a glob may begin with a bracket too
            value = yamlio.load(text, argument) if text.startswith("[") and text.endswith("]") else value
        elif text.startswith(("[", "{")) and key not in TEXT_KEYS and not TEXT_KEYS_OF_DATA.fullmatch(key):
            value = yamlio.load(text, argument)
        if value is None and not text:  # often a shell variable that is not set
            console.notice(f"{argument} has no value, which unsets it")
        if values.get(key, value) != value:
            console.notice(f"{key} is given more than once; the last value is used")
        values[key] = value
    return nest(values)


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
    return values
