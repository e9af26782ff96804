"""`submit` and `eval`: check a new run, write its directory, and start its job."""

import contextlib
import datetime
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from launcher import console
from launcher.checks import (
    algorithm,
    chain,
    episodes,
    inputs,
    length,
    model,
    reward,
    rows,
    scheduler,
    services,
    trackers,
)
from launcher.checks.chain import Chain
from launcher.commands import starting
from launcher.commands.starting import Started
from launcher.config import overrides, paths
from launcher.config.overrides import Layer
from launcher.config.settings import Settings, Training, compose
from launcher.jobs import layout, script
from launcher.runs import Run, event, snapshot
from launcher.runs.fork import Fork, source_of
from trainer.core import secrets
from trainer.core.errors import UserError
from trainer.data import SplitRows
from trainer.records.inputs import Inputs


@dataclass(frozen=True)
class Prepared:
    """A run that has passed every check. Nothing has been written yet."""

    arguments: Sequence[str]
    settings: Settings
    fork: Fork | None
    job: script.Job
    text: str
    rows: SplitRows | None = None  # the training data, if it was read
    links: Chain = field(default_factory=Chain)
    start: str = ""  # in a dry run, when Slurm expects to start the job


def submit(arguments: Sequence[str], command: Sequence[str], *, dry: bool, here: bool) -> Started | None:
    """Check and start a new run. A dry run prints the batch script, changes nothing and returns None."""
    prepared = prepare(arguments, command, dry=dry, here=here)
    if prepared.rows and isinstance(prepared.settings, Training):
        console.say("data: " + "\n  ".join(length.lines(prepared.settings, prepared.rows)))
    if dry:
        print(prepared.text, end="")
        scheduler.say_start(prepared.start)
        return None
    return launch(prepared)


def prepare(
    arguments: Sequence[str],
    command: Sequence[str],
    *,
    dry: bool,
    here: bool,
    suite: Sequence[tuple[Path, Layer]] = (),
    links: Chain | None = None,
) -> Prepared:
    """Compose the settings, run every check and render the batch script.

    `links` takes the place of `after`, for a command that needs more of other runs than its settings say.
    """
    given = overrides.from_arguments(arguments)
    source = source_of(str(given["from"])) if given.get("from") and not command else None
    settings = compose(given, command, source.config if source else None, suite)
    _check_name(Run(settings.run_dir))
    links, mode = links or Chain.of(settings.after), layout.mode_of(settings.cluster, here=here)
    fork, training, sizes = None, None, list[Settings]()
    if isinstance(settings, Training):
        if settings.fork:
            fork = links.fork(settings.fork)
            settings = fork.apply(settings)
        settings = links.with_models(settings)
    links.decide(settings, mode)
    stand_ins, reads = chain.stand_ins(settings), links.folders(settings)
    own = {key: settings.value(key) for key in stand_ins}
    settings = settings.changed(stand_ins)
    if isinstance(settings, Training):
        settings, training = _check_training(settings, fork, dry=dry)
    if settings.elastic:
        settings, sizes = starting.with_sizes(settings, here=here)
    elif isinstance(settings, Training) and settings.parallelism == "auto":
        from launcher.checks import auto_layout

        settings = auto_layout.for_submit(settings, mode)
    job = starting.make_job(settings, Path.cwd(), 1, dry=dry, here=here, sizes=sizes, reads=reads)
    text = script.render(job)
    expected = scheduler.check_dry_run(job, text, links.ahead) if dry else ""
    return Prepared(arguments, settings.changed(own), fork, job, text, training, links, expected)


def _check_training(settings: Training, fork: Fork | None, *, dry: bool) -> tuple[Training, SplitRows | None]:
    """Check the code, the model and the data. Return the settings with all that this fixes, and the training data."""
    if not settings.data.date:
        settings = settings.changed({"data.date": datetime.date.today().isoformat()})
    reward.check(settings)
    episodes.check(settings)
    algorithm.check(settings)
    services.check(settings)
    if settings.eval.only or not settings.train.epochs:  # epochs become steps only when the data has been read
        starting.check_steps(settings)
    trackers.check(settings)
    settings = model.check(settings, dry=dry)
    if fork and settings.model.sees:  # the rows may have turned it on just now
        settings = fork.apply(settings)
    if (training := rows.check(settings, dry=dry)) and settings.train.epochs:
        settings = starting.with_steps(settings, training)
        if fork:
            fork.check_length(settings)
        starting.check_steps(settings)
    return settings, training


def launch(prepared: Prepared) -> Started:
    """Create the run directory and start the job. The directory is removed again if no job was submitted."""
    settings, fork, run = prepared.settings, prepared.fork, Run(prepared.settings.run_dir)
    _create(run)
    try:
        if isinstance(settings, Training):
            snapshot.take(starting.code_folder(run, 1), settings, Path.cwd())
            inputs.pin(settings, Inputs(run.folder))
            if fork:
                fork.link_into(run.folder / "fork")
            if fork and not settings.eval.only:
                fork.copy_metrics(run)
        history = [event("submit", arguments=secrets.masked(prepared.arguments))]
        record = starting.summary(settings) | prepared.links.to_record()
        run.write_record(record | {"workdir": str(Path.cwd()), "code": 1, "history": history})
        return starting.start_job(run, settings, prepared.job, prepared.text, prepared.links, new_code=True)
    except BaseException:
        if not run.submissions():
            shutil.rmtree(run.folder, ignore_errors=True)
        raise


def submit_evaluation(arguments: Sequence[str], *, dry: bool, here: bool) -> Started | None:
    """Submit an evaluation. It takes the arguments of `submit`, and a bare RUN stands for `from=RUN`."""
    named = [word if "=" in word or word.endswith(paths.SUFFIXES) else f"from={word}" for word in arguments]
    keys = [word.partition("=")[0] for word in named]
    if unused := [key for key in keys if key.startswith(("train.", "algorithm.", "checkpoint.", "teacher."))]:
        console.notice(f"an evaluation does not train, so it does not use {', '.join(unused)}")
    if "rollout.temperature" in keys and not {"eval.temperature", "eval.samples_per_prompt"} & set(keys):
        console.notice(
            "an evaluation with one sample per prompt is greedy and ignores rollout.temperature; set "
            "eval.temperature to sample"
        )
    for key in {"rollout.top_p", "rollout.top_k"}.intersection(keys):
        console.notice(f"{key} applies only to training; an evaluation uses {key.replace('rollout', 'eval')}")
    return submit([*named, "eval.only=true"], (), dry=dry, here=here)


def submit_with_program(settings: Training, arguments: Sequence[str], like: Training | None = None) -> Started:
    """Submit the job that would train with `settings`, but with other `arguments` for the nodes' Python.

    The job gets the mounts and variables of a run with the settings `like`, if those are given.
    """
    job = replace(
        starting.make_job(like or settings, Path.cwd(), 1, dry=False, here=False, check_parallelism=False),
        command=arguments,
    )
    return launch(Prepared((), settings, None, job, script.render(job)))


def _check_name(run: Run) -> None:
    with contextlib.suppress(OSError):
        if not any(run.folder.iterdir()):
            return
    if os.path.lexists(run.folder):
        raise UserError(f"name={run.name}: {run.folder} exists; `resume` it, or choose another name")


def _create(run: Run) -> None:
    try:
        run.folder.parent.mkdir(parents=True, exist_ok=True)
        if run.folder.is_dir() and not any(run.folder.iterdir()):
            run.folder.rmdir()
        run.folder.mkdir()
    except OSError as error:
        _check_name(run)
        raise UserError(f"runs_dir={run.folder.parent}: cannot be written ({error.strerror}); choose another") from None
