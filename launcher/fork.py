"""`from=RUN@STEP`: a new run that starts at another's checkpoint."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from launcher import registry
from launcher.runs import Run
from launcher.settings import Training
from trainer import files
from trainer.checkpoints import catalog
from trainer.errors import UserError


@dataclass(frozen=True)
class Fork:
    source: Run
    checkpoint: Path

    @classmethod
    def find(cls, spec: str) -> Self:
        """Without `@STEP`, the newest checkpoint at the end of a step."""
        name, at, step = spec.rpartition("@")
        if not (at and step.isdigit()):
            name, step = spec, ""
        try:
            source = registry.find(name, to_change=True)
        except UserError as error:
            raise UserError(f"from={error}") from None
        listed = [path for folder in ("checkpoints", "fork") for path in catalog.listed(source.folder / folder)]
        steps = {position[0]: path for path in listed if (position := catalog.position_of(path))[1] == 0}
        wanted = int(step) if step else max(steps, default=0)
        if wanted not in steps:
            remedy = (
                f"choose step {' or '.join(map(str, sorted(steps)))}" if steps else "wait until it has saved a step"
            )
            raise UserError(f"from={spec}: {source.name} has no checkpoint of that step; {remedy}")
        try:
            catalog.read_manifest(steps[wanted])
        except catalog.DamagedError as error:
            raise UserError(f"from={spec}: the checkpoint is damaged ({error}); choose another step") from None
        return cls(source, steps[wanted])

    @property
    def step(self) -> int:
        return catalog.position_of(self.checkpoint)[0]

    def apply(self, settings: Training) -> Training:
        if settings.train.steps <= self.step:
            raise UserError(f"train.steps={settings.train.steps}: the fork starts after step {self.step}; give more")
        catalog.check_forks(catalog.read_manifest(self.checkpoint), settings)
        return settings.model_copy(update={"fork": f"{self.source.folder}@{self.step}"})

    def copy_to(self, run: Run) -> None:
        """Hard links cost no space, and outlive the source's own pruning."""
        shutil.copytree(self.checkpoint, run.folder / "fork" / self.checkpoint.name, copy_function=_link_or_copy)
        rows = [row for row in files.read_rows(self.source.folder / "metrics.jsonl") if row["step"] <= self.step]
        files.write_atomic(run.folder / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
