"""Finds before the queue what would otherwise fail in the job."""

import contextlib
import importlib.util
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from launcher import console, slurm
from launcher.checks import fetch, hub_cache, shapes
from launcher.checks.plan.fit import Fit
from launcher.config.profiles import VARIABLE
from launcher.config.settings import Command, Settings, Training
from launcher.jobs import container
from launcher.jobs.layout import Layout, Mode
from trainer import models, rewards
from trainer.config import Model, Rollout
from trainer.core import allocator
from trainer.core.errors import UserError
from trainer.data import copies, open_split, sources, template, used_splits
from trainer.models import adapters, hub, teacher, vision
from trainer.models.families import generic
from trainer.models.hub_config import HubConfig
from trainer.models.parallel import RolloutLayout, TrainLayout


def placement(settings: Settings, mode: Mode, layout: Layout, *, dry: bool) -> None:
    cluster, path = settings.cluster, str(settings.run_dir)
    if not path.isprintable() or set(path) & set("%\\"):
        raise UserError(f"name or runs_dir: Slurm would rewrite the `%`, `\\` or control code in {path!r}; rename it")
    if mode != "batch":
        for key, value in settings.retry.model_dump(exclude_defaults=True).items():
            if value:
                raise UserError(f"retry.{key}={value}: only a job of its own is retried; drop it, or submit one")
    unused = [f"cluster.{key}" for key in ("account", "partition", "qos", "sbatch") if getattr(cluster, key)]
    if mode == "here" and unused:
        console.notice(f"--here takes the allocation as it is, and does not use {', '.join(unused)}")
    _literal_variables(settings)
    container.check(cluster, dry=dry)
    if isinstance(settings, Command):
        _program(settings, mode)
    else:
        if ":" in path:
            raise UserError(f"name or runs_dir: Python cannot import from {path}, which has a `:`; rename it")
        _device(settings, layout)
        if layout.device == "cuda":
            allocator.check(variables := {**os.environ, **cluster.env})
            allocator.check_all_reduce(variables, settings.rollout.tp, settings.rollout.vllm)
        if not dry:
            _python(settings, mode)
    if mode == "batch" and not dry and not slurm.installed():
        raise UserError(f"cluster={cluster.name}: there is no sbatch here; use a login node, or cluster=local")


def _literal_variables(settings: Settings) -> None:
    if found := VARIABLE.search(settings.runs_dir):
        console.notice(f"runs_dir: {found[0]} is not expanded, so a folder gets that name; write the path out")
    for name, value in settings.cluster.env.items():
        if found := VARIABLE.search(value or ""):
            console.notice(f"cluster.env.{name}: {found[0]} is not expanded; for that, export {name} in cluster.setup")


def _as_here(settings: Settings) -> bool:
    """Whether the ranks will see this shell's programs."""
    cluster = settings.cluster
    return not (cluster.container.image or cluster.modules or cluster.setup or cluster.wrapper or cluster.template)


def _program(settings: Command, mode: Mode) -> None:
    word = settings.command[0]
    program = os.path.join(settings.workdir, word) if "/" in word else word  # noqa: PTH118 - keeps a leading ./
    if mode == "local" and _as_here(settings) and not shutil.which(program, path=settings.cluster.env.get("PATH")):
        raise UserError(f"command={word}: is not a program that can be run; check its name and rights")


def _device(settings: Training, layout: Layout) -> None:
    if layout.device == "cuda" and settings.model.dtype == "float32":
        raise UserError(
            "model.dtype=float32: flash attention on GPUs needs bfloat16; drop it, or set cluster.device=cpu"
        )
    if (
        layout.device == "cpu"
        and (share := settings.rollout.gpu_memory_utilization) != Rollout().gpu_memory_utilization
    ):
        console.notice(f"rollout.gpu_memory_utilization={share} has no effect on CPU")


def _python(settings: Training, mode: Mode) -> None:
    cluster = settings.cluster
    if cluster.python or cluster.container.image or cluster.wrapper:
        return
    if mode != "local" and cluster.arch not in (None, platform.machine()):
        # Only a notice: the profile may be wrong about the nodes, and there is time to build it while the job waits.
        if cluster.device == "cuda" and not Path(f"{sys.prefix}-{cluster.arch}").is_dir():
            console.notice(
                f"{cluster.arch} nodes cannot run this Python, and {sys.prefix}-{cluster.arch} does not exist; "
                "run `make setup-arm` before the job starts, or set cluster.python or cluster.container.image"
            )
    elif _as_here(settings) and importlib.util.find_spec("vllm") is None:
        raise UserError(
            f"cluster.python={sys.executable}: has no vLLM; install slurm-rl's `train` extra, or name another Python"
        )


def data(settings: Training, *, dry: bool = False) -> str:
    """Reads every row that the run will. Returns the training data's fingerprint, if it is read."""
    fingerprint, cache = "", hub_cache.for_submit(settings, dry=dry)
    for split in used_splits(settings):
        with _unless_uncached(settings):
            dataset = open_split(settings, split, cache=cache, keep=not dry)
            scored = settings.algorithm.rewarded if split == "train" else settings.scores
            if scored and settings.reward in rewards.BUILT_IN and dataset.unanswered:
                raise UserError(
                    f"reward={settings.reward}: needs a ground truth, but {dataset.unanswered} has none; "
                    "add an `answer` column, set data.answer_column, or give a reward of your own"
                )
            if dataset.pictured:
                guide = settings.teacher_model if split == "train" else None
                student = architecture(settings.model, "model", cache, settings.train.backend)
                wiser = architecture(guide, "teacher", cache, settings.train.backend) if guide else None
                vision.check_rows(settings, dataset.pictured, student, wiser)
            for notice in dataset.notices:
                console.notice(notice)
            if split == "train":
                fingerprint = dataset.fingerprint
    return fingerprint


def model(settings: Training, *, dry: bool) -> Training:
    """Checks the model, the teacher and the chat template. Returns the settings with the hub's revisions pinned."""
    cache = hub_cache.for_submit(settings, dry=dry)
    with contextlib.suppress(hub.NotCachedError):  # it is met again below, or by `data`
        settings = fetch.pin(settings, cache)
    with _unless_uncached(settings):
        student = architecture(settings.model, "model", cache, settings.train.backend)
        settings.longest(student.max_positions)
        vision.check_settings(settings, student)
        for name, source in hub_cache.models(settings).items():
            if settings.cluster.offline or not hub.looks_like_id(source.path):
                _weights(source, name, cache)
            elif not dry:
                hub_cache.check_download(source, f"{name}.path", cache)
        if student.tower:
            vision.pixels(settings, hub.fetch(settings.model, cache=cache, patterns=vision.PROCESSOR_FILES))
        if not student.links:
            _doubts(settings.model, "model.path", cache)
        _chat_template(settings, cache)
        if guide := settings.teacher_model:
            described = architecture(guide, "teacher", cache, settings.train.backend)
            if not described.links:
                _doubts(guide, "teacher.path", cache)
            ours, theirs = _tokenizer(settings.model, "model", cache), _tokenizer(guide, "teacher", cache)
            teacher.check(ours, student, theirs, described)
    return settings


def architecture(source: Model, section: str, cache: hub.Cache, backend: str) -> models.Architecture:
    key = f"{section}.path"
    if not hub.looks_like_id(source.path):
        if not Path(source.path).is_dir():
            raise UserError(f"{key}={source.path}: no such folder; give a model's folder, or a hub id (OWNER/NAME)")
        if source.revision:
            raise UserError(f"{section}.revision={source.revision}: {key} is a folder, which has none; drop it")
    return models.describe(hub.fetch(source, key, cache, ["config.json"]) / "config.json", source.path, key, backend)


def _doubts(source: Model, key: str, cache: hub.Cache) -> None:
    file, setting = hub.fetch(source, key, cache, ["config.json"]) / "config.json", f"{key}={source.path}"
    for doubt in generic.doubts(HubConfig(models.read_config(file, setting), setting)):
        console.notice(doubt)


def _tokenizer(source: Model, section: str, cache: hub.Cache) -> Path:
    """`plan` leaves a model in the cache with its config alone, and a dry run does not complete it."""
    folder = hub.fetch(source, key := f"{section}.path", cache, ["tokenizer.json"])
    if cache.only and hub.looks_like_id(source.path) and not any(folder.glob("tokenizer*")):
        raise cache.lacks(hub.Repository(key, source.path, source.revision))
    return folder


def _weights(source: Model, section: str, cache: hub.Cache) -> None:
    key = f"{section}.path"
    folder = hub.fetch(source, key, cache)
    if not hub.looks_like_id(source.path):
        hub.weight_files(folder, source.path, key)
        return
    # A cache that an older client has filled has no listing to tell what is missing.
    with contextlib.suppress(UserError):
        if hub.weight_files(folder, source.path) and any(folder.glob("tokenizer*")):
            return
    raise cache.lacks(hub.Repository(key, source.path, source.revision))


def _chat_template(settings: Training, cache: hub.Cache) -> None:
    if path := template.locate(settings.data, cache):
        template.check(template.borrowed(path, settings.data), settings.data)
    elif settings.data.chat_template_kwargs or settings.data.system_prompt:
        folder = hub.fetch(settings.model, cache=cache, patterns=["tokenizer_config.json", "chat_template.*"])
        template.check(template.of_folder(folder), settings.data)


@contextlib.contextmanager
def _unless_uncached(settings: Training) -> Iterator[None]:
    """A dry run downloads nothing."""
    try:
        yield
    except hub.NotCachedError as error:
        if settings.cluster.offline:
            raise
        console.notice(f"{error.repository} is not in the hub's cache, so a dry run does not check its files")


def parallelism(settings: Training, layout: Layout) -> None:
    """Checks the layouts and the adapters against the models, whose configs `model` has fetched."""
    try:
        student, guide = shapes.architectures(settings, dry=True)
    except hub.NotCachedError:  # only in a dry run, which has said so
        return
    ranks = layout.ranks
    adapters.for_backend(student, settings)
    rollout = RolloutLayout.of(settings, student, ranks) if settings.generates else None
    if settings.eval.only:
        return
    training = TrainLayout.of(settings, student, ranks, guide)
    if guide:
        TrainLayout.of_teacher(settings, guide, ranks)
    if layout.device == "cuda":
        for problem in Fit(settings, layout, student, guide).problems().values():
            console.notice(f"the run may not fit: by estimate, {problem}; `plan` with these settings proposes a change")
    if training.replicas < ranks or training.ep > 1 or (rollout and rollout.replicas < ranks):
        console.notice(f"training with {training}" + (f"; generating with {rollout}" if rollout else ""))


def paths(settings: Training) -> list[Path]:
    """What the ranks read, besides the run directory."""
    location = rewards.locate(settings.reward)
    named = [settings.data.chat_template, copies(settings), location and location[0].parent]
    named += [source.path for source in hub_cache.models(settings).values()]
    for split in used_splits(settings):
        for spec in filter(os.path.isabs, sources.specs(settings.data, split)):
            named += [spec, *{file.parent for file in sources.local(spec, split) if str(file) != spec}]
    if hub_cache.environment(settings) and hub_cache.in_job(settings) == hub_cache.here(settings):
        named.append(hub_cache.in_job(settings))
    return [Path(path) for path in named if path and Path(path).is_absolute() and os.path.exists(path)]  # noqa: PTH110
