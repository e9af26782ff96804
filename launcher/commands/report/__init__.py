"""`report`: one HTML page about runs, which needs no network and no script."""

import time
from collections.abc import Sequence
from pathlib import Path

import jinja2

from launcher import console
from launcher.commands import display
from launcher.commands.report import charts, tuning
from launcher.commands.report.facts import Facts
from launcher.config import duration, paths
from launcher.runs import registry, status
from trainer.core import files
from trainer.core.errors import UserError

COLOURS = ("#2b7bd6", "#e0701a", "#1f9e6e", "#c2478f", "#8464d8", "#a88a12", "#1aa3b8", "#d1453b")
DASHES = ("none", "6 3", "2 3")


def write(specs: Sequence[str], to: Path | None) -> Path:
    runs = list({run.folder.resolve(): run for run in map(registry.find, specs)}.values())
    if len(runs) < len(specs):
        console.notice("a run that is named twice is shown once")
    path = (to or (runs[0].folder if len(runs) == 1 else Path()) / "report.html").absolute()
    if path.suffix not in (".html", ".htm") or path.is_dir():  # it replaces the file, which must not be a record
        raise UserError(f"--to {path}: is not a file that ends in .html; name one")
    names = [run.name for run in runs]
    facts = [
        Facts(run, status.judged(run, now), run.name if names.count(run.name) == 1 else str(run.folder))
        for run, now in zip(runs, status.look(runs), strict=True)
    ]
    page = render(facts)
    try:
        files.write_atomic(path, page)
    except OSError as error:
        raise UserError(f"{path}: cannot be written ({error.strerror}); choose another with --to") from None
    return path


def render(runs: Sequence[Facts]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(paths.shipped("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"clock": _clock, "duration": duration.readable, "explain": display.explain}
    page = environment.get_template("report.html.j2").render(
        runs=runs, charts=charts, advise=tuning.advise, differences=_differences(runs), pen=_pen, now=time.time()
    )
    return console.plain(page)


def _differences(runs: Sequence[Facts]) -> dict[str, list[str]]:
    keys = dict.fromkeys(key for facts in runs for key in facts.flat_settings if key != "name")
    values = {key: [facts.flat_settings.get(key, "-") for facts in runs] for key in keys}
    return {key: row for key, row in values.items() if len(set(row)) > 1}


def _pen(run: int) -> tuple[str, str]:
    return COLOURS[run % len(COLOURS)], DASHES[run // len(COLOURS) % len(DASHES)]


def _clock(unix: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix))
