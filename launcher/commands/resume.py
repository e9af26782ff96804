"""`resume`: checks the changes to a stopped run, and starts it again."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from launcher import console
from launcher.checks import (
    algorithm,
    budget,
    chain,
    episodes,
    inputs,
    model,
    older_trainer,
    reward,
    rows,
    scheduler,
    services,
    trackers,
)
from launcher.checks.chain import Chain
from launcher.commands import starting
from launcher.commands.starting import Started
from launcher.config import overrides
from launcher.config.settings import Settings, Training, compose, load
from launcher.jobs import follow, layout, script
from launcher.runs import Run, event, results, snapshot, waiting
from trainer.core import files, schema, secrets
from trainer.core.errors import UserError
from trainer.records import catalog, followers, user_code
from trainer.records.inputs import NONE, Inputs


def resume_run(run: Run, arguments: Sequence[str], *, refresh: bool, dry: bool, here: bool) -> Started | None:
    """Start a stopped run again, with the changes in `arguments`. If that fails, its files are restored."""
    from launcher.runs import status

    with run.submitting():
        now = status.query([run])[0]
        if now.state in ("pending", "running"):
            raise UserError(f"{run.name}: is {now.state} as job {now.job_id}; wait until it ends, or cancel it first")
        record, before = run.record(), load(run.config)
        settings, pinned, completed_step = _changed(run, arguments), NONE, None
        budget.check_resume(settings, before, now)
        settings, links = _in_chain(run, settings, arguments, here=here)
        # A run that has learned has had its model. If that is gone, the checks must say so.
        stand_ins = {} if catalog.listed(run.folder / "checkpoints") else chain.stand_ins(settings)
        own, reads, sizes = {key: settings.value(key) for key in stand_ins}, links.folders(settings), list[Settings]()
        settings = settings.changed(stand_ins)
        if isinstance(settings, Training) and isinstance(before, Training):
            refresh = refresh or user_code.choices(settings) != user_code.choices(before)
            refresh = refresh or _names_new_code(run, before, settings)
            older_trainer.check(settings, before, refresh=refresh)
            pinned = Inputs(
                run.folder, starting.code_folder(run, record["code"]), _renewed(run, arguments, refresh=refresh)
            )
            settings = _check_training(run, settings, pinned, refresh=refresh, dry=dry)
            _check_possible_secrets(run, before, settings)
            if settings.eval.only != before.eval.only or (now.state == "completed" and before.eval.only):
                raise UserError(
                    f"{run.name}: an evaluation is a separate run that is made once; start a new one with `eval`"
                )
            if now.state == "completed" and settings.train.steps <= before.train.steps:
                key, value = ("epochs", before.train.epochs) if before.train.epochs else ("steps", before.train.steps)
                raise UserError(f"{run.name}: is complete; to train further, set train.{key} above {value:.12g}")
            completed_step = before.train.steps if now.state == "completed" else None
            results.check_resumable(run, completed_step)
            if not refresh:
                older_trainer.check_queue(starting.code_folder(run, record["code"]), settings, stand_ins)
            settings = _with_layout(settings, before, arguments, refresh=refresh, here=here)
        elif refresh:
            raise UserError(
                "--refresh-code: a command's code is not copied into the run, so there is nothing to refresh; remove "
                "the flag"
            )
        elif now.state == "completed":
            raise UserError(f"{run.name}: is complete; submit a new run")
        code = record["code"] + refresh
        if settings.elastic:
            settings, sizes = starting.with_sizes(settings, here=here)
        workdir = Path(record["workdir"])
        job = starting.make_job(settings, workdir, code, dry=dry, here=here, pinned=pinned, sizes=sizes, reads=reads)
        settings, text = settings.changed(own), script.render(job)
        if dry:
            scheduler.say_start(scheduler.check_dry_run(job, text, links.ahead))
            print(text, end="")
            return None

        kept = {path: path.read_text() for path in (run.config, run.script, run.completed) if path.exists()}
        try:
            if refresh and isinstance(settings, Training):
                snapshot.take(starting.code_folder(run, code), settings, workdir)
            # An older copy of the trainer reads the original files.
            if (
                isinstance(settings, Training)
                and (starting.code_folder(run, code) / "trainer/records/inputs.py").exists()
            ):
                inputs.pin(settings, pinned)
            if completed_step:
                results.keep_model(run, completed_step)
            run.completed.unlink(missing_ok=True)
            started = starting.start_job(run, settings, job, text, links, new_code=refresh)
        except (UserError, OSError):
            for path, content in kept.items():
                files.write_atomic(path, content, private=starting.has_secrets(before))
            raise
        resumed = event("resume", arguments=secrets.masked(arguments), refresh_code=refresh, job_id=started.job_id)
        history = [*record["history"], resumed]
        needs = links.to_record(record.get("needs") or ())
        run.write_record(record | starting.summary(settings) | needs | {"code": code, "history": history})
        follow.provide_judge(run)  # the gates may be new
        return started


def _changed(run: Run, arguments: Sequence[str]) -> Settings:
    """Return the run's stored settings with `arguments` applied."""
    given = overrides.from_arguments(arguments)
    for key in given.keys() & {"name", "runs_dir", "recipe", "from"}:
        raise UserError(
            f"{key}={given[key]}: a resumed run keeps its own {key}; to change it, fork the run with "
            f"`submit from={run.name}`"
        )
    # The directory may have been moved or renamed.
    return compose(given | {"name": run.name, "runs_dir": str(run.folder.parent)}, start=run.config)


def _in_chain[S: Settings](run: Run, settings: S, arguments: Sequence[str], *, here: bool) -> tuple[S, Chain]:
    """Return the settings and the chain of a resumed run. One that never started still waits for the same run."""
    if not run.attempts():
        chain.check_last_steps(run.record(), run.name)
    ahead = None if "after" in overrides.from_arguments(arguments) else waiting.ahead_of(run)
    links = Chain.of(str(ahead.folder) if ahead else settings.after)
    if isinstance(settings, Training):
        if settings.fork and (run.folder / "fork" / followers.AWAITED).exists():
            settings = cast(S, links.fork(settings.fork).apply(settings))
        settings = links.with_models(settings)
    links.decide(settings, layout.mode_of(settings.cluster, here=here))
    return settings, links


def _with_layout(
    settings: Training, before: Training, arguments: Sequence[str], *, refresh: bool, here: bool
) -> Training:
    """Return a resumed run's settings with the layout that `parallelism=auto` keeps or chooses."""
    if settings.parallelism == "auto" and not settings.elastic:  # each of several sizes gets its layout later
        from launcher.checks import auto_layout

        given = schema.flatten(overrides.from_arguments(arguments))
        settings = auto_layout.for_resume(settings, layout.mode_of(settings.cluster, here=here), before, given)
    # A config.yaml lists every key that its copy of the trainer knows, and that trainer would reject any other.
    if not refresh and (unknown := {"parallelism", "plan"} & settings.model_fields_set - before.model_fields_set):
        console.notice(
            "the run's copy of the trainer is older than `parallelism` and `plan.*`, so they are not stored, and the "
            "layout is stored as if you had given it; add --refresh-code to store them"
        )
        return Training.model_validate(settings.model_dump(mode="json", exclude_unset=True, exclude=unknown))
    return settings


def _names_new_code(run: Run, before: Training, settings: Training) -> bool:
    """Return whether a source names code that the run has yet to copy or to check.

    A new copy takes all other code as it is now, too. So a run that has learned something needs `--refresh-code`.
    """
    copied = [(each.folder.name, each.file) for each in user_code.named(before)]
    new = [each for each in user_code.named(settings) if (each.folder.name, each.file) not in copied]
    if new and catalog.listed(run.folder / "checkpoints"):
        raise UserError(
            f"{new[0].folder.key}={new[0].file}: the run has no copy of this file; add --refresh-code, which also "
            "takes all other code as it is now"
        )
    return bool(new) or (not catalog.listed(run.folder / "checkpoints") and _code_of(before) != _code_of(settings))


def _code_of(settings: Training) -> list[Any]:
    return [user_code.choices(view) for view in settings.views]


def _renewed(run: Run, arguments: Sequence[str], *, refresh: bool) -> set[str]:
    """Return the settings whose files a resume takes as they are now, and not as they were at submission."""
    keys = {"data.train", "data.eval"}
    if catalog.listed(run.folder / "checkpoints"):
        keys &= {".".join(key.split(".")[:2]) for key in schema.flatten(overrides.from_arguments(arguments))}
    else:  # nothing has been learned from them, and the user may have mended one
        keys |= {"model.path", "teacher.path", "data.chat_template"}
    return keys | set(user_code.KEYS if refresh else ())


def _check_training(run: Run, settings: Training, pinned: Inputs, *, refresh: bool, dry: bool) -> Training:
    if refresh:
        reward.check(settings)
        episodes.check(settings)
        algorithm.check(settings)
    elif pinned.code:
        for key in dict.fromkeys(folder.key for folder in snapshot.edited(pinned.code, settings)):
            owner = "tools'" if key == "tools" else f"{key}'s"
            console.notice(
                f"the {owner} files have been edited, but the run keeps its copy; add --refresh-code to use the new "
                "ones"
            )
    services.check(settings, code=refresh)
    for notice in pinned.verify(settings):
        console.notice(notice)
    settings = model.check(settings, dry=dry, inputs=pinned)
    trackers.check(settings, None if refresh else pinned.code)
    training = rows.check(settings, dry=dry, render=refresh, inputs=pinned)
    settings = starting.with_steps(settings, training) if training else settings
    starting.check_steps(settings)
    for checkpoint in catalog.listed(run.folder / "checkpoints"):
        with contextlib.suppress(catalog.DamagedError):  # the job reports it, and uses the previous checkpoint
            catalog.check_continues(
                catalog.read_manifest(checkpoint), settings, training.fingerprint if training else ""
            )
            break
    return settings


def _check_possible_secrets(run: Run, before: Training, settings: Training) -> None:
    """Refuse a change to a value that only may be a secret. A checkpoint has it masked, and so cannot tell."""
    old, new = (secrets.masked(each.identity(), surely=True) for each in (before, settings))
    for key in sorted(old.keys() & new.keys()) if catalog.listed(run.folder / "checkpoints") else ():
        if old[key] != new[key] and secrets.find({key: old[key]}):
            raise UserError(
                f"{key}: the run has trained with another value, and only a secret with a name such as api_key, token "
                f"or password may change; restore it, or fork the run with `submit from={run.name}`"
            )
