"""Expands a suite file or a sweep into its runs."""

import copy
import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveFloat

from launcher.config import overrides, paths
from launcher.config.overrides import Layer
from trainer.config import Text, only
from trainer.core import schema, secrets, yamlio
from trainer.core.errors import UserError
from trainer.core.schema import Section

MAX_SWEEP_RUNS = 256


class Published(Section):
    """A published speed to compare a run with."""

    tokens_per_second_per_gpu: PositiveFloat
    source: Text  # who measured it, with which version and on what


class Entry(Section):
    """One item of a suite file's `runs`."""

    recipe: Text
    label: Text | None = None
    settings: dict[str, Any] = Field(default_factory=dict)
    published: dict[str, Published] = Field(default_factory=dict)  # by profile


class File(Section):
    """A suite file."""

    version: Annotated[int, only(1, "this file was written for another release of slurm-rl")] = 1
    settings: dict[str, Any] = Field(default_factory=dict)
    runs: Annotated[list[Any], BeforeValidator(lambda runs: runs or [])] = Field(default_factory=list)


@dataclass(frozen=True)
class Case:
    """One run to submit: its label, its arguments, and the suite's layers of settings."""

    label: str
    arguments: list[str]
    suite: list[tuple[Path, Layer]] = field(default_factory=list)
    published: dict[str, Published] = field(default_factory=dict)


def of_file(path: Path) -> list[Case]:
    """Read a suite file and return its runs."""
    values = yamlio.load_file(path)
    try:
        file = schema.validate(File, values)
        if not file.runs:
            raise UserError("runs: is required; list the recipes under it")
        return _distinct([_case(path, file, index, entry) for index, entry in enumerate(file.runs)], "give a `label`")
    except UserError as error:
        raise UserError("\n".join(f"{path}: {line}" for line in str(error).split("\n"))) from None


def _case(path: Path, file: File, index: int, given: Any) -> Case:
    entry = schema.validate(Entry, given if isinstance(given, dict) else {"recipe": given}, f"runs.{index}.")
    if "name" in (both := file.settings | entry.settings):
        raise UserError(
            f"settings.name={both['name']}: a run is named after the suite and its `label`; remove this setting"
        )
    recipe = paths.find("recipes", "recipe", entry.recipe, path.parent, path)
    suite = [(path.parent, overrides.nest(copy.deepcopy(values))) for values in (file.settings, entry.settings)]
    return Case(_safe(entry.label or recipe.stem), [f"recipe={recipe}"], suite, entry.published)


def of_sweep(sweeps: Sequence[str], arguments: Sequence[str]) -> list[Case]:
    """Return a run for every combination of the swept values. The last key changes fastest."""
    taken, axes = {argument.partition("=")[0] for argument in arguments}, []
    for sweep in sweeps:
        key, _, text = sweep.partition("=")
        values = _split(text)
        if len(values) < 2 or not all(values):
            raise UserError(f"--sweep {sweep}: needs two or more values; write {key or 'KEY'}=A,B")
        if key == "name":
            raise UserError(f"--sweep {sweep}: runs are named after their values; give one name= for the sweep")
        if key in taken:
            raise UserError(f"--sweep {sweep}: {key} is given twice; keep one")
        taken.add(key)
        # Paths, lists and secrets make poor names, so they are numbered.
        plain = all(re.fullmatch(r"[\w.:+-]{1,24}", value) for value in values) and not secrets.find({key: values})
        words = [f"{key.rpartition('.')[2]}-{value if plain else number}" for number, value in enumerate(values, 1)]
        axes.append([(word, f"{key}={value}") for word, value in zip(words, values, strict=True)])
    if (count := math.prod(map(len, axes))) > MAX_SWEEP_RUNS:
        raise UserError(f"--sweep: would make {count} runs, and the limit is {MAX_SWEEP_RUNS}; give fewer values")
    points = (zip(*point, strict=True) for point in itertools.product(*axes))
    return _distinct([Case(_safe("-".join(words)), list(given)) for words, given in points], "give each value once")


def _split(text: str) -> list[str]:
    """Split `text` at the commas that are outside brackets."""
    values, depth = [""], 0
    for letter in text:
        depth += (letter in "[{(") - (letter in "]})")
        if letter == "," and not depth:
            values.append("")
        else:
            values[-1] += letter
    return [value.strip() for value in values]


def _safe(label: str) -> str:
    return re.sub(r"[^\w.+-]", "-", label)


def _distinct(cases: list[Case], remedy: str) -> list[Case]:
    for label, count in Counter(case.label for case in cases).items():
        if count > 1:
            raise UserError(f"{label}: is the label of {count} runs; {remedy}")
    return cases


def chosen(cases: list[Case], labels: Sequence[str]) -> list[Case]:
    """Return the cases that have one of `labels`, or all cases if `labels` is empty."""
    known = [case.label for case in cases]
    for label in (label for label in labels if label not in known):
        remedy = schema.suggest(label, known) or f"choose from {', '.join(known)}"
        raise UserError(f"--only {label}: the suite has no such run; {remedy}")
    return [case for case in cases if not labels or case.label in labels]
