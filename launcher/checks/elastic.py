"""`gpus=16..64`: finds the sizes within the range that the run divides and fits, and each one's layout."""

import contextlib
import io
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from launcher import console
from launcher.checks import auto_layout, parallelism, shapes
from launcher.checks.plan.fit import Fit
from launcher.config.planning import as_arguments
from launcher.config.settings import Settings, Training
from launcher.config.size_range import SizeRange
from launcher.jobs import layout
from launcher.jobs.layout import Layout, Mode
from trainer.core.errors import UserError
from trainer.models import Architecture, hub

MOST_SIZES = 12  # each is checked, and with `parallelism=auto` searched, before the queue
MOST_NODES = 4096
FIXED_IN_TEMPLATES = ("layout.nodes", "layout.ranks")


@dataclass(frozen=True)
class Option:
    """One size of a run, with the settings that an attempt of that size has."""

    settings: Settings
    layout: Layout
    seconds: float = 0  # per step, if a layout was chosen by that estimate


def resolve[S: Settings](settings: S, mode: Mode) -> tuple[S, list[Option]]:
    """Return the settings to store, and the sizes to ask for from the smallest up. Print those sizes.

    Outside the queue there is nothing to wait for, so the only size is the largest that is at hand.
    """
    sizes = _Sizes(settings)
    options = sizes.in_queue() if mode == "batch" else [sizes.at_hand(mode)]
    ranks = [option.layout.ranks for option in options]
    console.notice(f"{sizes.given}: each attempt takes {_either(ranks)} GPU(s){sizes.left_out()}")
    if not (isinstance(settings, Training) and settings.parallelism == "auto" and sizes.models):
        return settings, options
    chosen = [{key: each.settings.value(key) for key in settings.plan.chosen} for each in options]
    lines = [" ".join(as_arguments({"gpus": gpus} | values)) for gpus, values in zip(ranks, chosen, strict=True)]
    console.notice("parallelism=auto chose:\n  " + "\n  ".join(lines))
    return settings.changed(chosen[0] | {"plan.chosen_for_gpus": ranks[0], "plan.layouts": lines}), options


def _either(numbers: Sequence[int]) -> str:
    return " or ".join(filter(None, (", ".join(map(str, numbers[:-1])), str(numbers[-1]))))


def _thinned(counts: Sequence[int]) -> list[int]:
    """Return at most `MOST_SIZES` of some rising numbers: both ends, and those that can be halved most often."""
    ranked = sorted(counts, key=lambda count: (count not in (counts[0], counts[-1]), -(count & -count), count))
    return sorted(ranked[:MOST_SIZES])


class _Sizes:
    """Tries sizes for one run, and remembers why any of them does not suit it."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._key = settings, "gpus" if isinstance(settings.gpus, SizeRange) else "nodes"
        self._range: SizeRange = getattr(settings, self._key)
        self.given = f"{self._key}={self._range}"
        if settings.gpus and settings.nodes:
            raise UserError(f"gpus={settings.gpus}: nodes={settings.nodes} gives the size too; keep only the range")
        self._problems: dict[int, str] = {}  # by the value of `gpus` or `nodes`
        self.models: tuple[Architecture, Architecture | None] | None = None
        if isinstance(settings, Training):
            with contextlib.suppress(hub.NotCachedError):  # only in a dry run, which has already printed a notice
                self.models = shapes.architectures(settings, dry=True)

    def in_queue(self) -> list[Option]:
        """Return the sizes of a batch job. Slurm takes one `--segment`, so all are multiples of the smallest one's."""
        cluster, unit = self._settings.cluster, self._gpus_per_node()
        self._check_template()
        values = range(self._range, self._range.largest + 1, unit)
        if len(values) > MOST_NODES:
            raise UserError(f"{self.given}: spans more than {MOST_NODES:,} nodes; narrow it")
        ranks = (self._settings.ranks_per_node or 1) // unit
        counts = [value // unit for value in values if self._tried(self._divides, value, value * ranks)]
        found = (self._tried(self._option, count * unit, "batch") for count in _thinned(counts))
        options = [first := next(filter(None, found), None) or self._refuse()]
        segment = first.layout.segment or 1
        for count in _thinned([each for each in counts if each >= first.layout.nodes and each % segment == 0])[1:]:
            option = self._tried(self._option, count * unit, "batch", replace(first.layout, nodes=count))
            if option and option.seconds >= options[-1].seconds > 0:
                self._problems[count * unit] = "by estimate, a step is no faster than on fewer GPUs"
            elif option:
                options.append(option)
        if cluster.nodes_per_rack and cluster.segment is None and first.layout.nodes == 1 and len(options) > 1:
            console.notice(f"{self.given}: begins at one node, so a larger attempt may be scattered over racks")
        return options

    def at_hand(self, mode: Mode) -> Option:
        """Return the largest size that this machine or this allocation holds. Without GPUs, a rank takes one CPU."""
        for value in range(min(self._range.largest, self._range + MOST_NODES), self._range - 1, -1):
            option = self._tried(self._option, value, mode)
            crowded = option and mode == "local" and option.layout.device == "cpu" and value > (os.cpu_count() or 1)
            if option and (value == self._range or not crowded):
                return option
        self._refuse()

    def left_out(self) -> str:
        """Return the end of a sentence that says why the first of the other sizes is not taken."""
        if not self._problems:
            return ""
        value, more = min(self._problems), len(self._problems) - 1
        others = f" and {more} more size(s)" * bool(more)
        return f"; it leaves out {self._key}={value} ({self._problems[value]}){others}"

    def _gpus_per_node(self) -> int:
        """Return by how much the range's value grows with each node."""
        per_node = self._settings.ranks_per_node or 1
        if self._key == "gpus" and (self._range % per_node or self._range.largest % per_node):
            least = -(-self._range // per_node) * per_node
            most = max(self._range.largest // per_node * per_node, least + per_node)
            raise UserError(f"{self.given}: a job grows by whole nodes of {per_node} GPUs; write {least}..{most}")
        return per_node if self._key == "gpus" else 1

    def _check_template(self) -> None:
        path = self._settings.cluster.template
        if path and (used := [name for name in FIXED_IN_TEMPLATES if name.encode() in Path(path).read_bytes()]):
            raise UserError(
                f"{self.given}: cluster.template={path} uses {used[0]}, which is not known until the job starts; use "
                "$SLURM_JOB_NUM_NODES or $WORLD_SIZE there, or give one size"
            )

    def _tried[T](self, check: Callable[..., T], value: int, *arguments: object) -> T | None:
        """Return the result of a check, or None if it refuses the size. The chosen size gets its notices later."""
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                return check(value, *arguments)
        except UserError as error:
            self._problems[value] = str(error).partition("; ")[0]
            return None

    def _divides(self, value: int, ranks: int) -> bool:
        settings = self._settings
        if isinstance(settings, Training) and settings.parallelism == "manual" and self.models:
            parallelism.layouts(settings, *self.models, ranks)
        return True

    def _option(self, value: int, mode: Mode, job: Layout | None = None) -> Option:
        settings = self._settings.changed({self._key: int(value)})
        job = job or layout.choose(settings, mode)
        if job.segment:  # so that it does not change with the layout that is chosen for it
            settings = settings.changed({"cluster.segment": job.segment})
        if not (isinstance(settings, Training) and self.models):
            return Option(settings, job)
        seconds = 0.0
        if settings.parallelism == "auto":
            settings, choice = auto_layout.choose(Fit(settings, job, *self.models), explain=False)
            seconds = choice.time.seconds if job.device == "cuda" else 0
        parallelism.layouts(settings, *self.models, job.ranks)
        if job.device == "cuda" and (problems := Fit(settings, job, *self.models).problems()):
            raise UserError(f"by estimate, {next(iter(problems.values()))}")
        return Option(settings, job, seconds)

    def _refuse(self) -> NoReturn:
        value = max(self._problems)
        raise UserError(
            f"{self.given}: no size in this range suits the run; at {self._key}={value}, {self._problems[value]}; "
            f"change the range, or run `plan` with {self._key}={value}"
        )
