"""Describes how much of its training data a run goes through."""

from collections.abc import Iterator
from typing import Any

from launcher.config.settings import Training
from trainer.data import SplitRows


def facts(settings: Training, rows: SplitRows | None) -> dict[str, Any]:
    """Return the steps, rows and epochs of a run, and those of each source of a mixture. Unknown ones are None."""
    if not rows:
        steps = None if settings.train.epochs else settings.train.steps
        return {"steps": steps, "rows": None, "epochs": settings.train.epochs, "sources": {}}
    prompts = settings.train.steps * settings.algorithm.prompts_per_step
    total, sources = sum(view.origin.weight for view, _ in rows.sources), {}
    for view, dataset in rows.sources if rows.is_mixture else ():
        share = view.origin.weight / total
        sources[view.origin.name] = {"share": share, "rows": len(dataset), "epochs": share * prompts / len(dataset)}
    return {"steps": settings.train.steps, "rows": len(rows), "epochs": prompts / len(rows), "sources": sources}


def lines(settings: Training, rows: SplitRows) -> Iterator[str]:
    """Yield a line about the whole run, and one for each source of a mixture."""
    found, algorithm = facts(settings, rows), settings.algorithm
    text = f"{len(rows):,} rows; {found['steps']:,} steps of {algorithm.prompts_per_step} prompts are {_epochs(found)}"
    text += ", and dynamic sampling draws more" * algorithm.dynamic_sampling
    forked = (settings.fork or "").rpartition("@")[2]
    yield text + f"; the first {forked} steps are those of the forked run" * forked.isdecimal()
    for name, source in found["sources"].items():
        yield f"{name}: {100 * source['share']:.3g}% of the prompts, {source['rows']:,} rows, {_epochs(source)}"


def _epochs(found: dict[str, Any]) -> str:
    epochs = found["epochs"]
    return "1 epoch" if epochs == 1 else f"{epochs:,.0f} epochs" if epochs >= 100 else f"{epochs:.3g} epochs"
