"""Starts a run, and starts it again."""

import contextlib
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from launcher import console, slurm
from launcher.checks import advice, hub_cache, preflight
from launcher.config import overrides
from launcher.config import paths as places
from launcher.config import settings as run_settings
from launcher.config.overrides import Layer
from launcher.config.settings import Command, Settings, Training
from launcher.jobs import cuda_queues, layout, script
from launcher.jobs.layout import Mode
from launcher.runs import Run, Submission, event, registry, snapshot
from launcher.runs.fork import Fork
from trainer import rewards
from trainer.core import files
from trainer.core.errors import UserError
from trainer.records import catalog


@dataclass(frozen=True)
class Started:
    run: Run
    job_id: str
    attempt: int
    summary: str


@dataclass(frozen=True)
class Prepared:
    """A run that has passed every check, and of which nothing is written yet."""

    arguments: Sequence[str]
    settings: Settings
    fork: Fork | None
    job: script.Job
    text: str


def submit(arguments: Sequence[str], command: Sequence[str], *, dry: bool, here: bool) -> Started | None:
    """A dry run prints the script and changes nothing."""
    prepared = prepare(arguments, command, dry=dry, here=here)
    if dry:
        print(prepared.text, end="")
        return None
    return launch(prepared)


def prepare(
    arguments: Sequence[str], command: Sequence[str], *, dry: bool, here: bool, suite: Sequence[tuple[Path, Layer]] = ()
) -> Prepared:
    given = overrides.from_arguments(arguments)
    fork = Fork.find(str(given["from"])) if given.get("from") and not command else None
    settings = run_settings.compose(given, command, fork.source.config if fork else None, suite)
    if isinstance(settings, Training):
        if settings.fork:
            fork = fork or Fork.find(settings.fork)
            settings = fork.apply(settings)
        rewards.check(settings.reward, settings.reward_kwargs)
        advice.check(settings)
        _check_gates(settings)
        settings = preflight.model(settings, dry=dry)
        preflight.data(settings, dry=dry)
    job = _plan(settings, Path.cwd(), 1, dry=dry, here=here)
    return Prepared(arguments, settings, fork, job, script.render(job))


def launch(prepared: Prepared) -> Started:
    settings, fork, run = prepared.settings, prepared.fork, Run(prepared.settings.run_dir)
    _create(run)
    try:
        if isinstance(settings, Training):
            snapshot.take(_code(run, 1), settings.reward)
            if fork:
                fork.link_into(run.folder / "fork")
            if fork and not settings.eval.only:
                fork.copy_metrics(run)
        history = [event("submit", arguments=list(prepared.arguments))]
        run.write_record(_summary(settings) | {"workdir": str(Path.cwd()), "code": 1, "history": history})
        return _start(run, settings, prepared.job, prepared.text, new_code=True)
    except (UserError, OSError):
        if not run.submissions():
            shutil.rmtree(run.folder, ignore_errors=True)
        raise


def evaluate(arguments: Sequence[str], *, dry: bool, here: bool) -> Started | None:
    """The arguments of `submit`, among which a bare RUN stands for `from=RUN`."""
    named = [word if "=" in word or word.endswith(places.SUFFIXES) else f"from={word}" for word in arguments]
    keys = [word.partition("=")[0] for word in named]
    if unused := [key for key in keys if key.startswith(("train.", "algorithm.", "checkpoint.", "teacher."))]:
        console.notice(f"an evaluation does not train, so it does not use {', '.join(unused)}")
    if "rollout.temperature" in keys and not {"eval.temperature", "eval.samples_per_prompt"} & set(keys):
        console.notice("one sample a prompt is greedy whatever rollout.temperature is; set eval.temperature")
    return submit([*named, "eval.only=true"], (), dry=dry, here=here)


def submit_instead(settings: Training, arguments: Sequence[str], like: Training | None = None) -> Started:
    """Submit the job that would train with `settings`, but with other `arguments` for the nodes' Python.

    The job gets the mounts and variables of a run with the settings `like`, if those are given.
    """
    run = Run(settings.run_dir)
    job = replace(_plan(like or settings, Path.cwd(), 1, dry=False, here=False, checked=False), command=arguments)
    text = script.render(job)
    _create(run)
    try:
        snapshot.take(_code(run, 1), settings.reward)
        run.write_record(_summary(settings) | {"workdir": str(Path.cwd()), "code": 1, "history": [event("submit")]})
        return _start(run, settings, job, text, new_code=True)
    except (UserError, OSError):
        if not run.submissions():
            shutil.rmtree(run.folder, ignore_errors=True)
        raise


def resume(run: Run, arguments: Sequence[str], *, refresh: bool, dry: bool, here: bool) -> Started | None:
    from launcher.runs import status

    with run.submitting():
        now = status.look([run])[0]
        if now.state in ("pending", "running"):
            raise UserError(f"{run.name}: is {now.state} as job {now.job_id}; let it be, or cancel it first")
        record, before = run.record(), run_settings.load(run.config)
        settings = _changed(run, arguments)
        if isinstance(settings, Training) and isinstance(before, Training):
            refresh = refresh or settings.reward != before.reward
            settings = _check_training(run, settings, _code(run, record["code"]), refresh=refresh, dry=dry)
            if settings.eval.only != before.eval.only or (now.state == "completed" and before.eval.only):
                raise UserError(f"{run.name}: an evaluation is a run of its own, and is made once; use `eval`")
            if now.state == "completed" and settings.train.steps <= before.train.steps:
                raise UserError(f"{run.name}: is complete; to train on, give train.steps above {before.train.steps}")
        elif refresh:
            raise UserError("--refresh-code: a command's code is not copied, so it always runs as it is; drop the flag")
        elif now.state == "completed":
            raise UserError(f"{run.name}: is complete; submit a new run")
        code = record["code"] + refresh
        job = _plan(settings, Path(record["workdir"]), code, dry=dry, here=here)
        text = script.render(job)
        if dry:
            print(text, end="")
            return None

        kept = {path: path.read_text() for path in (run.config, run.script, run.completed) if path.exists()}
        try:
            if refresh and isinstance(settings, Training):
                snapshot.take(_code(run, code), settings.reward)
            run.completed.unlink(missing_ok=True)
            started = _start(run, settings, job, text, new_code=refresh)
        except (UserError, OSError):
            for path, content in kept.items():
                files.write_atomic(path, content)
            raise
        resumed = event("resume", arguments=list(arguments), refresh_code=refresh, job_id=started.job_id)
        history = [*record["history"], resumed]
        run.write_record(record | _summary(settings) | {"code": code, "history": history})
        return started


def _changed(run: Run, arguments: Sequence[str]) -> Settings:
    given = overrides.from_arguments(arguments)
    for key in given.keys() & {"name", "runs_dir", "recipe", "from"}:
        raise UserError(f"{key}={given[key]}: a resumed run keeps its own; fork it with `submit from={run.name}`")
    # The directory may have been moved or renamed.
    return run_settings.compose(given | {"name": run.name, "runs_dir": str(run.folder.parent)}, start=run.config)


def _check_training(run: Run, settings: Training, code: Path, *, refresh: bool, dry: bool) -> Training:
    if refresh:
        rewards.check(settings.reward, settings.reward_kwargs)
    elif snapshot.reward_changed(code, settings.reward):
        console.notice("the reward's files have been edited, but the run keeps its copy; --refresh-code takes them")
    settings = preflight.model(settings, dry=dry)
    advice.check(settings)
    _check_gates(settings)
    fingerprint = preflight.data(settings, dry=dry)
    for checkpoint in catalog.listed(run.folder / "checkpoints"):
        with contextlib.suppress(catalog.DamagedError):  # the job names it, and uses the one before
            catalog.check_continues(catalog.read_manifest(checkpoint), settings, fingerprint)
            break
    return settings


def _check_gates(settings: Training) -> None:
    if settings.gates:
        from launcher.runs import gates

        gates.check(settings.gates, settings)


def _code(run: Run, number: int) -> Path:
    return run.folder / "code" / str(number)


def _plan(settings: Settings, workdir: Path, code: int, *, dry: bool, here: bool, checked: bool = True) -> script.Job:
    """The layouts can be `checked` only against a model that exists."""
    cluster, run = settings.cluster, Run(settings.run_dir)
    mode: Mode = "here" if here else "local" if cluster.scheduler == "local" else "batch"
    shape = layout.choose(settings, mode)
    preflight.placement(settings, mode, shape, dry=dry)
    common = (settings.name, run.folder, mode, cluster, shape, settings.time, settings.retry)
    if isinstance(settings, Command):
        return script.Job(*common, Path(settings.workdir), settings.command, paths=[run.folder])
    if checked:
        preflight.parallelism(settings, shape)
    env = {"RL_REWARD_SNAPSHOT": str(_code(run, code) / "reward")}
    env |= hub_cache.environment(settings) | cuda_queues.environment(settings, shape.device)
    arguments = ["-P", "-m", "trainer", str(run.config)]
    paths = [run.folder, *preflight.paths(settings)]
    return script.Job(
        *common, workdir, arguments, under_python=True, code=_code(run, code), env=env, paths=paths, divides_cpus=True
    )


def _summary(settings: Settings) -> dict[str, object]:
    """What `status` needs, so that it does not have to read the settings."""
    steps = None
    if isinstance(settings, Training):
        steps = int((settings.fork or "0").rpartition("@")[2]) if settings.eval.only else settings.train.steps
    return {"cluster": settings.cluster.name, "steps": steps, "gates": settings.gates}


def _create(run: Run) -> None:
    try:
        run.folder.parent.mkdir(parents=True, exist_ok=True)
        if run.folder.is_dir() and not any(run.folder.iterdir()):
            run.folder.rmdir()
        run.folder.mkdir()
    except OSError as error:
        if os.path.lexists(run.folder):
            raise UserError(f"name={run.name}: {run.folder} exists; `resume` it, or choose another name") from None
        raise UserError(f"runs_dir={run.folder.parent}: cannot be written ({error.strerror}); choose another") from None


def _start(run: Run, settings: Settings, job: script.Job, text: str, *, new_code: bool) -> Started:
    (run.folder / "logs").mkdir(exist_ok=True)  # without it Slurm fails the job and says nothing
    cluster = settings.cluster.model_copy(update={"device": job.layout.device})  # `auto` must not fall back later
    # The run's copy of an earlier trainer would refuse the keys that have been added since.
    config = run_settings.dump(settings.model_copy(update={"cluster": cluster}), defaults=new_code)
    files.write_atomic(run.config, config)
    files.write_atomic(run.script, text)
    attempt = run.next_attempt()
    if job.mode == "batch":
        from launcher.jobs.executor import ScriptExecutor

        submission = Submission(ScriptExecutor(run.folder / "logs").send(job, text).job_id, "submitted")
    else:
        submission = _spawn(run, job)
    run.add(submission)
    registry.remember(run)
    summary = f"{run.name}: job {submission.job_id}, {job.layout} (cluster={job.cluster.name})\nlog: {attempt.log}"
    return Started(run, submission.job_id, attempt.number, summary)


def _spawn(run: Run, job: script.Job) -> Submission:
    """In a session of its own, so that it outlives this command and its terminal."""
    allocation = ("SLURM_JOB", "SLURM_NODELIST", "SLURM_CLUSTER") if job.mode == "here" else ()
    dropped = [name for name in slurm.leaking_variables(()) if not name.startswith(allocation)]
    env = {name: value for name, value in os.environ.items() if name not in dropped}
    if job.mode == "local":  # the GPUs that this shell has been given stay its own
        env |= {name: value for name, value in os.environ.items() if name == "CUDA_VISIBLE_DEVICES"}
    with (run.folder / "logs" / "process.out").open("a") as output:
        process = subprocess.Popen(
            ["bash", run.script],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    job_id = os.environ["SLURM_JOB_ID"] if job.mode == "here" else f"local-{process.pid}"
    submission = Submission(job_id, "process", socket.gethostname(), str(process.pid))
    while process.poll() is None and not run.is_running(submission):  # /proc shows its arguments a moment late
        time.sleep(0.01)
    return submission
