"""Writes the tables of the reference pages in docs/ from the code: `python scripts/reference_pages.py`."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel

from launcher.config.settings import Training
from trainer.config import verl
from trainer.config.services import Service
from trainer.records import metrics

DOCS = Path(__file__).parents[1] / "docs"
MARK = "<!-- Written by scripts/reference_pages.py from here on. -->\n"
HEADER = "| Key | Default | Meaning |\n|---|---|---|\n"


def rows(schema: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in schema.model_fields.items():
        key = prefix + (field.alias or name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from rows(field.annotation, f"{key}.")
        elif field.is_required():
            yield f"| `{key}` | required | {field.description} |\n"
        else:
            unset = field.default in (None, [], {}) or key in ("name", "services.NAME.folder")
            default = field.default if isinstance(field.default, str) else json.dumps(field.default)
            yield f"| `{key}` | {'' if unset else f'`{default}`'} | {field.description} |\n"
        if key == "services":
            yield from rows(Service, "services.NAME.")


def settings_tables() -> str:
    every = list(rows(Training))
    profile = [row for row in every if row.startswith("| `cluster.")]
    recipe = [row for row in every if row not in profile]
    return f"\n## Recipe keys\n\n{HEADER}{''.join(recipe)}\n## Profile keys\n\n{HEADER}{''.join(profile)}"


def metric_table(title: str, section: str, table: Sequence[metrics.Metric]) -> str:
    """Return a section of the metrics page. Columns that would be empty are left out."""
    columns = {
        "Metric": [f"`{section}/{metric.name}`" for metric in table],
        "Meaning": [metric.meaning for metric in table],
        "Averaged over": [metrics.DENOMINATORS[metric.per] if metric.per else "" for metric in table],
        "Only with": [metric.when.text for metric in table],
    }
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    return _table(title, [columns, *zip(*columns.values(), strict=True)])


def metrics_tables() -> str:
    sections = [
        ("Training", "train", metrics.TRAIN),
        ("Each source of a mixture", "train/NAME", metrics.SOURCE),
        ("Evaluation", "eval", metrics.EVAL),
        ("Time and memory", "time", metrics.TIME),
    ]
    return "".join(metric_table(*section) for section in sections)


def verl_tables() -> str:
    def keys(names: str) -> str:
        return ", ".join(f"`{name}`" for name in names.split())

    equivalent = [[keys(row.verl), keys(row.ours), row.note, keys(row.nemo)] for row in verl.TABLE if row.ours]
    needless = [[keys(row.verl), row.note] for row in verl.TABLE if not row.ours]
    return _table("Equivalent settings", [["verl", "slurm-rl", "Note", "NeMo RL"], *equivalent]) + _table(
        "Settings that you can drop", [["verl", "Why"], *needless]
    )


def _table(title: str, lines: Sequence[Iterable[str]]) -> str:
    header, *body = map(list, lines)
    return f"\n## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *body])


def pages() -> dict[Path, str]:
    """Return the text that each page should have: its own introduction, and then the tables."""
    tables = {DOCS / "settings.md": settings_tables(), DOCS / "metrics.md": metrics_tables()}
    tables[DOCS / "coming-from-verl.md"] = verl_tables()
    return {page: page.read_text().partition(MARK)[0] + MARK + text for page, text in tables.items()}


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text)
