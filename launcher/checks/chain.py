"""Chains: checks what a run takes from other runs, and finds the one that it must wait for."""

import os
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from launcher import console
from launcher.config.settings import Settings, Training, load
from launcher.jobs.layout import Mode
from launcher.runs import Run, jobs, registry, waiting
from launcher.runs.fork import AwaitedFork, Fork, named_run, source_of, split
from trainer.core.errors import UserError
from trainer.records import catalog, followers, products, snapshots
from trainer.records.inputs import Inputs

MODELS = ("model.path", "teacher.path")


@dataclass(frozen=True)
class Need:
    """Another run that this one depends on."""

    given: str  # the setting that names it
    run: Run
    point: str | None = None  # `last`, `best` or a step; None if only the order matters
    awaited: bool = False  # it has yet to complete
    last_step: int | None = None  # what `last` stood for, if that was given

    def to_record(self) -> dict[str, object]:
        return {"run": str(self.run.folder), "point": self.point, "last_step": self.last_step}


@dataclass
class Chain:
    """Collects a run's needs."""

    needs: list[Need] = field(default_factory=list)
    ahead: Run | None = None  # the run to wait for, which `decide` finds

    @classmethod
    def of(cls, after: str | None) -> "Chain":
        """Begin with the run that `after=` names, if any."""
        return cls([_completion(Need(f"after={after}", named_run(after, "after=")))] if after else [])

    def point(self, given: str, run: Run, point: str) -> str:
        """Note the need for a run's checkpoint, and return its step, or `best` if that is not known yet.

        `last` and `best` are decided when the run completes.
        """
        source = training_settings(run, given)
        last = str(source.train.steps)
        if point == "last":
            need = _completion(Need(given, run, point, last_step=source.train.steps))
            if not source.checkpoint.export_merged:  # there is no hf/, so it is made from the last checkpoint
                need = _of_checkpoint(replace(need, point=last), source)
        elif point == last and products.has_final_model(run.folder):
            need = Need(given, run, "last")  # its hf/ folder serves, even without the checkpoint
        else:
            need = Need(given, run, point)
            need = _of_checkpoint(_completion(need) if self._is_undecided(run, point) else need, source)
        self.needs.append(need)
        return last if need.point == "last" else str(need.point)

    def fork(self, spec: str) -> Fork:
        """Return the checkpoint that `from=` names. Unless this run waits for the other, it must exist already."""
        run, point, given = source_of(spec), split(spec)[1], f"from={spec}"
        if point != "last" and not self._waits_for(run):
            return Fork.at(run, point, given)
        point = self.point(given, run, point or "last")
        if not self.needs[-1].awaited:
            return Fork.at(run, point, given)
        self.needs[-1] = replace(self.needs[-1], point=point)  # it needs the checkpoint, and not hf/
        return AwaitedFork.of(run, training_settings(run, given), point)

    def with_models[S: Settings](self, settings: S) -> S:
        """Return the settings with a folder in place of each `RUN@POINT`. The job writes that folder if need be."""
        changes = {}
        for key in MODELS:
            if reference := _reference(key, path := settings.value(key)):
                (run, point), given = reference, f"{key}={path}"
                changes[key] = str(export_folder(given, run, self.point(given, run, point)))
        return cast(S, settings.changed(changes))

    def decide(self, settings: Settings, mode: Mode) -> None:
        """Find the run to wait for, if there is any, and check that this job can wait for it."""
        awaited = {need.run.folder.resolve(): need for need in self.needs if need.awaited}
        last = [one for one in awaited.values() if all(_leads_to(one.run, other.run) for other in awaited.values())]
        if not awaited:
            return
        if not last:
            first, second, *_ = awaited.values()
            raise UserError(
                f"{second.given}: {first.given} names another run that has yet to complete, and a run can wait for "
                f"only one; submit one of them with after= the other, or wait until one has completed"
            )
        _check_can_wait(last[0], settings, mode)
        self.ahead = last[0].run
        console.notice(f"the run starts only when {self.ahead.name} has completed and passed its gates")

    def folders(self, settings: Settings) -> list[Path]:
        """Return the directories of the other runs that the job reads."""
        named = [need.run.folder for need in self.needs if need.point]
        if isinstance(settings, Training) and (settings.run_dir / "fork" / followers.AWAITED).exists():
            named.append(Path(split(settings.fork or "")[0]))
        return [*named, *(source.run_dir for _, source in _trainers(settings))]

    def to_record(self, earlier: Sequence[object] = ()) -> dict[str, object]:
        """Return the field of run.json from which `clean` learns what this run needs of others."""
        needs = [*earlier, *(record for need in self.needs if (record := need.to_record()) not in earlier)]
        return {"needs": needs} if needs else {}

    def _is_undecided(self, run: Run, point: str) -> bool:
        """Return whether a step, or `best`, is known to exist only once the run has completed."""
        saved = point.isdecimal() and int(point) in snapshots.by_step(run.folder)
        return not saved and (self._waits_for(run) or not _has_ended(run))

    def _waits_for(self, run: Run) -> bool:
        return any(need.awaited and _leads_to(need.run, run) for need in self.needs)


def export_folder(given: str, run: Run, point: str) -> Path:
    """Return the folder in which a run's model is or will be, for a result of `Chain.point`."""
    folder = followers.export_path(run.folder, point, training_settings(run, given).train.steps)
    if not (folder.exists() or os.access(run.folder, os.W_OK)):
        raise UserError(f"{given}: {run.folder} cannot be written; give its hf/ folder, or use `export --to`")
    return folder


def training_settings(run: Run, given: str) -> Training:
    """Return the settings of a run whose model is wanted."""
    settings = load(run.config)
    if not isinstance(settings, Training) or settings.eval.only:
        raise UserError(f"{given}: {run.name} trains no model; name a training run")
    return settings


def stand_ins(settings: Settings) -> dict[str, object]:
    """Return changes that put, in the place of each model that does not exist yet, the one that it is trained from.

    Training changes only the weights, the chat template and the context length, so all other checks apply to that one.
    """
    changes: dict[str, object] = {}
    for key, source in _trainers(settings):
        changes |= {key: source.model.path, key.replace("path", "revision"): source.model.revision}
        for carried in ("data.chat_template", "model.max_positions") if key == "model.path" else ():
            if source.value(carried) and not (settings.value(carried) or changes.get(carried)):
                changes[carried] = source.value(carried)
    return changes


def _trainers(settings: Settings) -> Iterator[tuple[str, Training]]:
    """Yield each key that names a future model with the settings of the runs that lead to it, the nearest first."""
    for key in MODELS if isinstance(settings, Training) else ():
        path = settings.value(key)
        while path and (unwritten := followers.unwritten_export(path)):
            source = Inputs(unwritten[0]).with_template(training_settings(Run(unwritten[0]), f"{key}={path}"))
            yield key, source
            path = source.model.path


def _reference(key: str, path: str | None) -> tuple[Run, str] | None:
    """Return the run and the point that a model's path names, unless it is an ordinary path."""
    if path and (unwritten := followers.unwritten_export(path)):
        return Run(unwritten[0]), unwritten[1]
    if not (path and (match := re.fullmatch(r"(.+)@([^/@]+)", path))) or Path(path).exists():
        return None
    name, point = split(path)
    if point:
        return named_run(name, f"{key}="), point
    if any(run.name == Path(match[1]).name for run in registry.all_runs()):
        raise UserError(f"{key}={Path(path).name}: has no point `{match[2]}`; write @last, @best or a step such as @40")
    return None


def _has_ended(run: Run) -> bool:
    from launcher.runs import status

    return status.query([run], accounting=False)[0].ended


def _completion(need: Need) -> Need:
    """Return the need as awaited if its run has yet to complete. Refuse one whose run has ended in any other way."""
    from launcher.runs import status

    run = need.run
    if not run.completed.exists() and not (now := status.query([run], accounting=False)[0]).ended:
        return replace(need, awaited=True)
    if not run.completed.exists():
        state = "been cancelled" if now.state == "cancelled" else now.state
        raise UserError(f"{need.given}: {run.name} has {state}, so this run would never start; `resume` that one first")
    if missed := waiting.missed_gate(run):
        remedy = f"give its folder, {run.folder / 'hf'}" if need.point else "set after=null"
        raise UserError(f"{need.given}: {run.name} has {missed}; to start all the same, {remedy}")
    return need


def _of_checkpoint(need: Need, source: Training) -> Need:
    """Check that the checkpoint of a need exists, or will. Return the need with its step, if that is known."""
    point = str(need.point)
    if point.isdecimal() and int(point) < source.train.steps and not need.run.completed.exists():
        _check_keeps_steps(need)
    if not need.awaited:
        return replace(need, point=str(Fork.at(need.run, point, need.given).step))
    _check_will_be_saved(source, need)
    return need


def _leads_to(run: Run | None, earlier: Run) -> bool:
    """Return whether `run` is `earlier`, or waits for it, directly or through others."""
    seen = set()
    while run and (folder := run.folder.resolve()) not in seen:
        seen.add(folder)
        run = waiting.ahead_of(run)
    return earlier.folder.resolve() in seen


def _check_keeps_steps(need: Need) -> None:
    """Refuse a step that a run which goes on would delete, because its trainer knows of no runs behind it."""
    run = need.run
    if not (run.folder / f"code/{run.record()['code']}/trainer/records/followers.py").exists() and not _has_ended(run):
        raise UserError(
            f"{need.given}: {run.name} has an older copy of the trainer, which would not keep that step; `export` the "
            "step once it is saved, and give that folder"
        )


def check_last_steps(record: Mapping[str, Any], name: str) -> None:
    """Refuse to start a run whose `@last` has come to mean another step. `record` is its run.json."""
    for need in record.get("needs") or ():
        other = Run(Path(need["run"]))
        if need.get("last_step") and other.exists() and (steps := other.record()["steps"]) != need["last_step"]:
            raise UserError(
                f"{name}: was submitted for {other.name}@last when that was step {need['last_step']}, and now it is "
                f"step {steps}; submit it again"
            )


def _check_will_be_saved(source: Training, need: Need) -> None:
    """Refuse a point of which the unfinished run will never have a checkpoint."""
    name, steps, checkpoint = need.run.name, source.train.steps, source.checkpoint
    if need.point == "best":
        if not checkpoint.keep_best:
            raise UserError(
                f"{need.given}: {name} has no checkpoint.keep_best, so it may not keep that step; use @last"
            )
        return
    step = int(need.point or 0)
    when_evaluated = source.eval.every_steps * bool(checkpoint.keep_best)
    intervals = sorted({checkpoint.every_steps, checkpoint.snapshot_every_steps, when_evaluated} - {0})
    if not 0 < step <= steps or (step < steps and all(step % each for each in intervals)):
        saved = f"every {' and every '.join(map(str, intervals))} steps, and " * bool(intervals)
        raise UserError(f"{need.given}: {name} saves {saved}at its last step, {steps}; choose such a step")
    if step <= (catalog.newest_step(need.run.folder) or 0) and step not in snapshots.by_step(need.run.folder):
        raise UserError(f"{need.given}: {name} is past that step, and has not kept its checkpoint; choose a later one")


def _check_can_wait(need: Need, settings: Settings, mode: Mode) -> None:
    run, given = need.run, need.given
    if _leads_to(run, Run(settings.run_dir)):
        raise UserError(f"{given}: {run.name} itself waits for {settings.name}; cancel it first")
    if dependency := settings.cluster.sbatch.get("dependency"):
        raise UserError(
            f"cluster.sbatch.dependency={dependency}: {given} sets the job's dependency; remove one of them"
        )
    needed = ("conclude_followers", *['-I "$RL_JUDGE_GATES"'] * bool(run.record().get("gates")))
    if not all(part in run.script.read_text(errors="replace") for part in needed):
        raise UserError(
            f"{given}: the script or the template of {run.name} is from an earlier release, which had no chains; "
            "wait until it has completed, or cancel it and `resume` it"
        )
    process = next((last for last in run.submissions()[-1:] if last.kind == "process"), None)
    if (mode == "batch") == bool(process) or (process and process.host != socket.gethostname()):
        where = f"outside the queue, on {process.host}" if process else "as a batch job"
        raise UserError(
            f"{given}: {run.name} runs {where}, and a run can wait only for one that runs in the same way; submit this "
            f"one likewise, or wait until {run.name} has completed"
        )
    if not process and (theirs := jobs.slurm_cluster(run)) != settings.cluster.slurm_cluster:
        raise UserError(
            f"{given}: {run.name} is on another of the site's clusters ({theirs or 'the default one'}), and Slurm's "
            "dependencies do not cross them; use the same cluster.sbatch.clusters"
        )
