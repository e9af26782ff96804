"""What `submit` and `resume` share: the last checks, the job, and its start."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from launcher import console
from launcher.checks import (
    advice,
    budget,
    chain,
    hub_cache,
    inputs,
    parallelism,
    placement,
    trackers,
)
from launcher.config.settings import Command, Settings, Training, dump
from launcher.jobs import cuda_queues, follow, layout, script, start
from launcher.runs import Run
from trainer.core import files, secrets
from trainer.data import SplitRows
from trainer.records.inputs import NONE, Inputs


@dataclass(frozen=True)
class Started:
    """A run that has just been submitted or resumed."""

    run: Run
    job_id: str
    attempt: int
    summary: str


def with_steps(settings: Training, training: SplitRows) -> Training:
    """Return the settings with the steps that their epochs take, and say so if an earlier run recorded others."""
    before, resolved = settings.train, settings.with_rows(len(training))
    if "steps" in before.model_fields_set and before.steps != resolved.train.steps:
        console.notice(f"train.epochs={before.epochs:g} now takes {resolved.train.steps} steps, and not {before.steps}")
    return resolved


def check_steps(settings: Training) -> None:
    """Run the checks that depend on the number of steps."""
    advice.check(settings)
    if settings.gates:
        from launcher.runs import gates

        gates.check(settings.gates, settings)


def code_folder(run: Run, number: int) -> Path:
    return run.folder / "code" / str(number)


def with_sizes[S: Settings](settings: S, *, here: bool) -> tuple[S, list[Settings]]:
    """Return an elastic run's settings as they are to be stored, and as they are at each size."""
    from launcher.checks import elastic

    settings, options = elastic.resolve(settings, layout.mode_of(settings.cluster, here=here))
    return settings, [option.settings for option in options]


def make_job(
    settings: Settings,
    workdir: Path,
    code: int,
    *,
    dry: bool,
    here: bool,
    check_parallelism: bool = True,
    pinned: Inputs = NONE,
    sizes: Sequence[Settings] = (),
    reads: Sequence[Path] = (),
) -> script.Job:
    """Size and check the job. `check_parallelism` must be False if the model does not exist yet.

    `sizes` has an elastic run's settings at each of its sizes. `reads` are further folders for a container to mount.
    """
    settings = sizes[0] if sizes else settings
    cluster, run = settings.cluster, Run(settings.run_dir)
    mode = layout.mode_of(cluster, here=here)
    job_layout = layout.choose(settings, mode)
    if len(sizes) > 1:
        counts = tuple(each.nodes or (each.gpus or 0) // job_layout.tasks_per_node for each in sizes)
        job_layout = replace(job_layout, node_counts=counts)
    placement.check(settings, mode, job_layout, dry=dry)
    common = (settings.name, run.folder, mode, cluster, job_layout, settings.time, settings.retry)
    budget.check(settings, job_layout.most_gpus)
    make = functools.partial(script.Job, *common, max_gpu_hours=settings.max_gpu_hours)
    if isinstance(settings, Command):
        return make(Path(settings.workdir), settings.command, paths=[run.folder, *reads])
    if check_parallelism:
        parallelism.check(settings, job_layout)
    env = {"RL_REWARD_SNAPSHOT": str(code_folder(run, code) / "reward")}
    env |= hub_cache.environment(settings)
    for each in sizes or [settings]:
        env |= cuda_queues.environment(each, job_layout.device) if isinstance(each, Training) else {}
    env |= trackers.environment(settings)
    arguments = ["-P", "-m", "trainer", str(run.config)]
    mounts = [run.folder, *inputs.paths(settings, pinned), *trackers.paths(settings), *reads]
    mounts += [run.folder.parent] * (job_layout.device == "cuda")  # for the compile caches that runs share
    return make(
        workdir,
        arguments,
        under_python=True,
        code=code_folder(run, code),
        env=env,
        paths=mounts,
        divides_cpus=True,
    )


def summary(settings: Settings) -> dict[str, object]:
    """Return the fields of run.json that `status` needs, so that it does not have to read the settings."""
    steps = None
    if isinstance(settings, Training):
        point = (settings.fork or "").rpartition("@")[2]  # it may be `best`, if that step is not known yet
        steps = (int(point) if point.isdecimal() else 0) if settings.eval.only else settings.train.steps
    return {"cluster": settings.cluster.name, "steps": steps, "gates": settings.gates}


def has_secrets(settings: Settings) -> bool:
    return bool(secrets.find(settings.model_dump(mode="json")))


def start_job(
    run: Run, settings: Settings, job: script.Job, text: str, links: chain.Chain, *, new_code: bool
) -> Started:
    """Write the config and the batch script, start the job or put it behind another run, and record it."""
    (run.folder / "logs").mkdir(exist_ok=True)  # without it, Slurm fails the job with no message
    cluster = settings.cluster.model_copy(update={"device": job.layout.device})  # `auto` must not fall back later
    # The run's copy of an older trainer would reject keys that have been added since.
    config = dump(settings.model_copy(update={"cluster": cluster}), defaults=new_code)
    if private := has_secrets(settings):
        (run.folder / "logs").chmod(0o700)  # it gets a copy of the script, and a program may print what it was given
        console.notice("the settings hold a secret, so only you can read the run's config.yaml, job.sbatch and logs")
    files.write_atomic(run.config, config, private=private)
    files.write_atomic(run.script, text, private=private)
    attempt = run.next_attempt()
    follow.register(run, [(need.run, need.point) for need in links.needs])
    with follow.behind(run, links.ahead) as options:
        submission = start.job(run, replace(job, options=options), text)
    for path in (run.folder / "logs").iterdir() if private else ():
        path.chmod(0o600)
    line = f"{run.name}: job {submission.job_id}, {job.layout} (cluster={job.cluster.name})\nlog: {attempt.log}"
    return Started(run, submission.job_id, attempt.number, line)
