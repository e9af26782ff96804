"""Writes docs/settings.md's tables from the schema: `python scripts/settings_page.py`."""

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from launcher.config.settings import Training

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"
MARK = "<!-- Written by scripts/settings_page.py from here on. -->\n"
HEADER = "| Key | Default | Meaning |\n|---|---|---|\n"


def rows(schema: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in schema.model_fields.items():
        key = prefix + (field.alias or name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from rows(field.annotation, f"{key}.")
        elif field.is_required():
            yield f"| `{key}` | required | {field.description} |\n"
        else:
            unset = field.default in (None, [], {}) or key == "name"
            default = field.default if isinstance(field.default, str) else json.dumps(field.default)
            yield f"| `{key}` | {'' if unset else f'`{default}`'} | {field.description} |\n"


def page() -> str:
    every = list(rows(Training))
    profile = [row for row in every if row.startswith("| `cluster.")]
    recipe = [row for row in every if row not in profile]
    tables = f"\n## Recipe keys\n\n{HEADER}{''.join(recipe)}\n## Profile keys\n\n{HEADER}{''.join(profile)}"
    return PAGE.read_text().partition(MARK)[0] + MARK + tables


if __name__ == "__main__":
    PAGE.write_text(page())
