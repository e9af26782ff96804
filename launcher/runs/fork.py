"""`from=RUN@STEP`: a new run that starts at another's checkpoint."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from launcher.config.settings import Training, load
from launcher.runs import Run, registry
from trainer.core import files
from trainer.core.errors import UserError
from trainer.records import catalog


@dataclass(frozen=True)
class Fork:
    source: Run
    checkpoint: Path

    @classmethod
    def find(cls, spec: str, key: str = "from=") -> Self:
        """Without `@STEP` or `@best`, the newest checkpoint at the end of a step."""
        name, at, step = spec.rpartition("@")
        if not (at and (step.isdecimal() or step == "best")):
            name, step = spec, ""
        try:
            source = registry.find(name, to_change=True)
        except UserError as error:
            raise UserError(f"{key}{error}") from None
        listed = [path for folder in ("checkpoints", "fork") for path in catalog.listed(source.folder / folder)]
        steps = {position[0]: path for path in listed if (position := catalog.position_of(path))[1] == 0}
        chosen = _best(source) if step == "best" else steps.get(int(step) if step else max(steps, default=0))
        if chosen is None:
            remedy = (
                f"choose step {' or '.join(map(str, sorted(steps)))}" if steps else "wait until it has saved a step"
            )
            which = "an evaluated step" if step == "best" else "that step"
            raise UserError(f"{key}{spec}: {source.name} has no checkpoint of {which}; {remedy}")
        try:
            catalog.read_manifest(chosen)
        except catalog.DamagedError as error:
            raise UserError(f"{key}{spec}: the checkpoint is damaged ({error}); choose another step") from None
        return cls(source, chosen)

    @property
    def step(self) -> int:
        return catalog.position_of(self.checkpoint)[0]

    def apply(self, settings: Training) -> Training:
        if settings.train.steps <= self.step and not settings.eval.only:
            raise UserError(f"train.steps={settings.train.steps}: the fork starts after step {self.step}; give more")
        catalog.check_forks(catalog.read_manifest(self.checkpoint), settings)
        return settings.model_copy(update={"fork": f"{self.source.folder}@{self.step}"})

    def link_into(self, folder: Path) -> Path:
        """Hard links cost no space, and outlive the source's own pruning."""
        try:
            return shutil.copytree(self.checkpoint, folder / self.checkpoint.name, copy_function=_link_or_copy)
        except (FileNotFoundError, shutil.Error):
            if self.checkpoint.exists():
                raise
            raise UserError(f"{self.checkpoint}: the run has just dropped it; choose a later step") from None

    def copy_metrics(self, run: Run) -> None:
        rows = [row for row in files.read_rows(self.source.folder / "metrics.jsonl") if row["step"] <= self.step]
        files.write_atomic(run.folder / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def _best(run: Run) -> Path | None:
    config = load(run.config)
    ranked = catalog.best(run.folder / "checkpoints", config.best_metric) if isinstance(config, Training) else []
    return ranked[0] if ranked else None


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
