"""`from=RUN@STEP`: starts a new run from another run's checkpoint."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from launcher import console
from launcher.config.settings import Training, load
from launcher.runs import Run, registry
from trainer.core import files
from trainer.core.errors import UserError
from trainer.core.pinned import Pinned
from trainer.records import catalog, followers, inputs, products, snapshots


def split(spec: str) -> tuple[str, str]:
    """Return the run and the point in `RUN@POINT`. The point is a step, `best`, `last`, or empty."""
    name, at, point = spec.rpartition("@")
    return (name, point) if at and (point.isdecimal() or point in ("best", "last")) else (spec, "")


def named_run(name: str, key: str) -> Run:
    """Return the one run that a setting names. Error messages begin with `key`."""
    try:
        return registry.find(name, to_change=True)
    except UserError as error:
        raise UserError(f"{key}{error}") from None


def source_of(spec: str) -> Run:
    """Return the run that `from=` names."""
    run = named_run(split(spec)[0], "from=")
    if run.record()["steps"] is None:
        raise UserError(f"from={spec}: {run.name} runs a command, and so has no checkpoint; name a training run")
    return run


@dataclass(frozen=True)
class Fork:
    """An end-of-step checkpoint of a run, to fork, evaluate or export."""

    source: Run
    checkpoint: Path

    @classmethod
    def find(cls, spec: str, key: str = "from=") -> Self:
        """Return the checkpoint that `spec` names: RUN@STEP, RUN@best, RUN@last, or RUN for the newest one.

        Error messages begin with `key`.
        """
        name, point = split(spec)
        return cls.at(named_run(name, key), point, f"{key}{spec}")

    @classmethod
    def at(cls, source: Run, point: str, given: str) -> Self:
        """Return a run's checkpoint at a point, as `split` returns it. Messages begin with `given`."""
        step = str(source.record()["steps"] or 0) if point == "last" else point
        steps = {number: paths[0] for number, paths in snapshots.by_step(source.folder).items()}
        chosen = _best(source) if step == "best" else steps.get(int(step) if step else max(steps, default=0))
        if chosen is None:
            if steps:
                remedy = f"choose step {' or '.join(map(str, sorted(steps)))}"
            elif source.completed.exists():
                remedy = "it has completed without keeping one, so use its hf/ folder, if it has one, as model.path"
            else:
                remedy = "wait until it has saved a step, or `resume` it if it has stopped"
            which = "an evaluated step" if step == "best" else f"step {step}" if step else "a finished step"
            raise UserError(f"{given}: {source.name} has no checkpoint of {which}; {remedy}")
        try:
            catalog.read_manifest(chosen)
        except catalog.DamagedError as error:
            raise UserError(f"{given}: the checkpoint is damaged ({error}); choose another step") from None
        if not step.isdecimal():
            _notice_better_step(source, given, catalog.position_of(chosen)[0], best=step == "best")
        _notice_changed_model(source)
        return cls(source, chosen)

    @property
    def step(self) -> int:
        return catalog.position_of(self.checkpoint)[0]

    def apply(self, settings: Training) -> Training:
        """Check that a run with `settings` can start from this checkpoint, and return them with the fork recorded."""
        if not settings.train.epochs:
            self.check_length(settings)
        catalog.check_forks(catalog.read_manifest(self.checkpoint), settings)
        return settings.model_copy(update={"fork": f"{self.source.folder}@{self.step}"})

    def check_length(self, settings: Training) -> None:
        """Refuse a run that would end at or before this checkpoint."""
        train = settings.train
        if train.steps <= self.step and not settings.eval.only:
            start = f"the fork starts after step {self.step}"
            raise UserError(
                f"train.epochs={train.epochs:g}: ends at step {train.steps}, but {start}; raise it, or set train.steps"
                if train.epochs
                else f"train.steps={train.steps}: {start}; set train.steps above that"
            )

    def link_into(self, folder: Path) -> Path:
        """Hard-link the checkpoint into `folder`, and return the new path.

        Links take no space, and remain when the source run deletes its checkpoint. Where linking fails, files are
        copied.
        """
        try:
            return files.link_tree(self.checkpoint, folder / self.checkpoint.name)
        except (FileNotFoundError, shutil.Error):
            if self.checkpoint.exists():
                raise
            raise UserError(
                f"{self.checkpoint}: the run has just deleted this checkpoint; choose a later step"
            ) from None

    def copy_metrics(self, run: Run) -> None:
        """Copy the source run's metrics up to this step into `run`."""
        products.copy_metrics(self.source.folder, run.folder, self.step)


@dataclass(frozen=True)
class AwaitedFork(Fork):
    """A checkpoint that an unfinished run has yet to save. The fork's own job links it as it starts."""

    settings: Training  # of the source
    point: str  # a step, or `best`

    @classmethod
    def of(cls, source: Run, settings: Training, point: str) -> Self:
        latest = settings.train.steps if point == "best" else int(point)
        return cls(source, source.folder / "checkpoints" / catalog.name_of(latest, 0), settings, point)

    def apply(self, settings: Training) -> Training:
        if not settings.train.epochs:
            self.check_length(settings)
        catalog.check_forks({"settings": self.settings.identity()}, settings)
        return settings.model_copy(update={"fork": f"{self.source.folder}@{self.point}"})

    def link_into(self, folder: Path) -> Path:
        folder.mkdir(exist_ok=True)
        (folder / followers.AWAITED).touch()
        return folder

    def copy_metrics(self, run: Run) -> None:
        """Leave that to the job too, because the source has yet to log them."""


def _best(run: Run) -> Path | None:
    config = load(run.config)
    ranked = snapshots.best(run.folder, config.best_metric) if isinstance(config, Training) else []
    return ranked[0] if ranked else None


def _notice_better_step(run: Run, spec: str, step: int, best: bool) -> None:
    """Say so if the newest step, or the `best` one, is not the one chosen because it has no checkpoint."""
    rows = list(files.with_steps(files.read_rows(run.folder / "metrics.jsonl")))
    if not best:
        if rows and (last := rows[-1]["step"]) > step:
            console.notice(f"{spec}: takes step {step}, the newest with a checkpoint; the run has reached step {last}")
        return
    config = load(run.config)
    assert isinstance(config, Training)
    metric = config.best_metric
    values = {row["step"]: row[metric] for row in rows if row.get(metric) is not None}
    top = (min if metric.endswith("/loss") else max)(values, key=values.__getitem__, default=step)
    if step in values and values[top] != values[step]:
        remedy = "" if config.checkpoint.keep_best or not top else "; checkpoint.keep_best keeps the best steps"
        console.notice(
            f"{spec}: takes step {step}, with {metric} {values[step]:.4g}; step {top} had {values[top]:.4g}, but has "
            f"no checkpoint{remedy}"
        )


def _notice_changed_model(run: Run) -> None:
    """Say so if the model's files are no longer those on which the run was trained."""
    for folder in run.folder.glob("inputs/model.path-*"):
        pinned = Pinned.read(folder)
        if pinned and pinned.root.exists() and (changed := pinned.changes().changed):
            console.notice(
                f"model.path: {inputs.listed(changed)} changed since {run.name} was submitted; the tokenizer, the "
                "frozen weights and the KL reference now come from the changed files"
            )
