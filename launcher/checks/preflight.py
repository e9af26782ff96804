"""Checks that run before submission, to find mistakes that would otherwise fail the job after its wait in the queue."""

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
from trainer.data import cache_folder, open_split, sources, template, used_splits
from trainer.models import adapters, hub, teacher, vision
from trainer.models.families import generic
from trainer.models.hub_config import HubConfig
from trainer.models.parallel import RolloutLayout, TrainLayout


def placement(settings: Settings, mode: Mode, layout: Layout, *, dry: bool) -> None:
    """Check that the job can start in this mode: its paths, retries, container, device and program."""
    cluster, path = settings.cluster, str(settings.run_dir)
    if not path.isprintable() or set(path) & set("%\\"):
        raise UserError(
            f"name or runs_dir: the path {path!r} contains `%`, `\\` or a control character, which Slurm would "
            "rewrite; choose another"
        )
    if mode != "batch":
        for key, value in settings.retry.model_dump(exclude_defaults=True).items():
            if value:
                raise UserError(
                    f"retry.{key}={value}: only batch jobs are retried, not local runs or --here; remove this "
                    "setting, or submit a batch job"
                )
    unused = [f"cluster.{key}" for key in ("account", "partition", "qos", "sbatch") if getattr(cluster, key)]
    if mode == "here" and unused:
        console.notice(f"--here uses the existing allocation, so it ignores {', '.join(unused)}")
    _notice_unexpanded_variables(settings)
    container.check(cluster, dry=dry)
    if isinstance(settings, Command):
        _check_program(settings, mode)
    else:
        if ":" in path:
            raise UserError(
                f"name or runs_dir: Python cannot import from {path}, because it contains `:`; choose another"
            )
        _check_device(settings, layout)
        if layout.device == "cuda":
            allocator.check(variables := {**os.environ, **cluster.env})
            allocator.check_all_reduce(variables, settings.rollout.tp, settings.rollout.vllm)
        if not dry:
            _check_python(settings, mode)
    if mode == "batch" and not dry and not slurm.installed():
        raise UserError(f"cluster={cluster.name}: there is no sbatch here; use a login node, or cluster=local")


def _notice_unexpanded_variables(settings: Settings) -> None:
    if found := VARIABLE.search(settings.runs_dir):
        console.notice(f"runs_dir: {found[0]} is not expanded, so it becomes a folder's name; write out the full path")
    for name, value in settings.cluster.env.items():
        if found := VARIABLE.search(value or ""):
            console.notice(
                f"cluster.env.{name}: {found[0]} is not expanded; to expand it, export {name} in cluster.setup instead"
            )


def _shares_this_environment(settings: Settings) -> bool:
    """Return whether the ranks will see the same programs as this shell."""
    cluster = settings.cluster
    return not (cluster.container.image or cluster.modules or cluster.setup or cluster.wrapper or cluster.template)


def _check_program(settings: Command, mode: Mode) -> None:
    word = settings.command[0]
    program = os.path.join(settings.workdir, word) if "/" in word else word  # noqa: PTH118 - keeps a leading ./
    if (
        mode == "local"
        and _shares_this_environment(settings)
        and not shutil.which(program, path=settings.cluster.env.get("PATH"))
    ):
        raise UserError(f"command={word}: is not a program that can be run; check its name and permissions")


def _check_device(settings: Training, layout: Layout) -> None:
    if layout.device == "cuda" and settings.model.dtype == "float32":
        raise UserError(
            "model.dtype=float32: flash attention on GPUs needs bfloat16; remove this setting, or set "
            "cluster.device=cpu"
        )
    if (
        layout.device == "cpu"
        and (share := settings.rollout.gpu_memory_utilization) != Rollout().gpu_memory_utilization
    ):
        console.notice(f"rollout.gpu_memory_utilization={share} has no effect on CPU")


def _check_python(settings: Training, mode: Mode) -> None:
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
    elif _shares_this_environment(settings) and importlib.util.find_spec("vllm") is None:
        raise UserError(
            f"cluster.python={sys.executable}: has no vLLM; install slurm-rl's `train` extra, or choose another Python"
        )


def data(settings: Training, *, dry: bool = False) -> str:
    """Read and check every row that the run will use.

    Returns the fingerprint of the training data, or an empty string if that data was not read.
    """
    fingerprint, cache = "", hub_cache.for_submit(settings, dry=dry)
    for split in used_splits(settings):
        with _unless_uncached(settings):
            dataset = open_split(settings, split, cache=cache, keep=not dry)
            scored = settings.algorithm.rewarded if split == "train" else settings.scores
            if scored and settings.reward in rewards.BUILT_IN and dataset.first_without_answer:
                raise UserError(
                    f"reward={settings.reward}: needs a ground truth, but {dataset.first_without_answer} has none; "
                    "add an `answer` column, set data.answer_column, or give a reward of your own"
                )
            if dataset.first_with_images:
                teacher_model = settings.teacher_model if split == "train" else None
                student = architecture(settings.model, "model", cache, settings.train.backend)
                teacher_architecture = (
                    architecture(teacher_model, "teacher", cache, settings.train.backend) if teacher_model else None
                )
                vision.check_rows(settings, dataset.first_with_images, student, teacher_architecture)
            for notice in dataset.notices:
                console.notice(notice)
            if split == "train":
                fingerprint = dataset.fingerprint
    return fingerprint


def model(settings: Training, *, dry: bool) -> Training:
    """Check the model, the teacher and the chat template, and return the settings with hub revisions pinned."""
    cache = hub_cache.for_submit(settings, dry=dry)
    with contextlib.suppress(hub.NotCachedError):  # it is raised again below, or in `data`
        settings = fetch.pin(settings, cache)
    with _unless_uncached(settings):
        student = architecture(settings.model, "model", cache, settings.train.backend)
        settings.longest(student.max_positions)
        vision.check_settings(settings, student)
        for name, source in hub_cache.models(settings).items():
            if settings.cluster.offline or not hub.looks_like_id(source.path):
                _check_weights(source, name, cache)
            elif not dry:
                hub_cache.check_download(source, f"{name}.path", cache)
        if student.tower:
            vision.pixels(settings, hub.fetch(settings.model, cache=cache, patterns=vision.PROCESSOR_FILES))
        if not student.mappings:
            _print_generic_notices(settings.model, "model.path", cache)
        _check_chat_template(settings, cache)
        if teacher_model := settings.teacher_model:
            teacher_architecture = architecture(teacher_model, "teacher", cache, settings.train.backend)
            if not teacher_architecture.mappings:
                _print_generic_notices(teacher_model, "teacher.path", cache)
            student_tokenizer, teacher_tokenizer = (
                _tokenizer_folder(settings.model, "model", cache),
                _tokenizer_folder(teacher_model, "teacher", cache),
            )
            teacher.check(student_tokenizer, student, teacher_tokenizer, teacher_architecture)
    return settings


def architecture(source: Model, section: str, cache: hub.Cache, backend: str) -> models.Architecture:
    """Return the architecture of the model in config section `section`, read from its config.json."""
    key = f"{section}.path"
    if not hub.looks_like_id(source.path):
        if not Path(source.path).is_dir():
            raise UserError(f"{key}={source.path}: no such folder; give a model's folder, or a hub id (OWNER/NAME)")
        if source.revision:
            raise UserError(
                f"{section}.revision={source.revision}: {key} is a folder, and only hub models have revisions; remove "
                "this setting"
            )
    return models.describe(hub.fetch(source, key, cache, ["config.json"]) / "config.json", source.path, key, backend)


def _print_generic_notices(source: Model, key: str, cache: hub.Cache) -> None:
    file, setting = hub.fetch(source, key, cache, ["config.json"]) / "config.json", f"{key}={source.path}"
    for doubt in generic.doubts(HubConfig(models.read_config(file, setting), setting)):
        console.notice(doubt)


def _tokenizer_folder(source: Model, section: str, cache: hub.Cache) -> Path:
    """Return the folder that holds a model's tokenizer.

    It can be missing from a cached model: `plan` caches only the config, and a dry run downloads nothing.
    """
    folder = hub.fetch(source, key := f"{section}.path", cache, ["tokenizer.json"])
    if cache.only and hub.looks_like_id(source.path) and not any(folder.glob("tokenizer*")):
        raise cache.lacks(hub.Repository(key, source.path, source.revision))
    return folder


def _check_weights(source: Model, section: str, cache: hub.Cache) -> None:
    key = f"{section}.path"
    folder = hub.fetch(source, key, cache)
    if not hub.looks_like_id(source.path):
        hub.weight_files(folder, source.path, key)
        return
    # A cache that was filled by an older hub client has no file listing, so look for the files themselves.
    with contextlib.suppress(UserError):
        if hub.weight_files(folder, source.path) and any(folder.glob("tokenizer*")):
            return
    raise cache.lacks(hub.Repository(key, source.path, source.revision))


def _check_chat_template(settings: Training, cache: hub.Cache) -> None:
    if path := template.locate(settings.data, cache):
        template.check(template.read(path, settings.data), settings.data)
    elif settings.data.chat_template_kwargs or settings.data.system_prompt:
        folder = hub.fetch(settings.model, cache=cache, patterns=["tokenizer_config.json", "chat_template.*"])
        template.check(template.of_folder(folder), settings.data)


@contextlib.contextmanager
def _unless_uncached(settings: Training) -> Iterator[None]:
    """Skip the enclosed checks with a notice if they need a download, which a dry run does not make."""
    try:
        yield
    except hub.NotCachedError as error:
        if settings.cluster.offline:
            raise
        console.notice(f"{error.repository} is not in the hub's cache, so a dry run does not check its files")


def parallelism(settings: Training, layout: Layout) -> None:
    """Check the parallel layouts and LoRA adapters against the models, whose configs `model` has fetched."""
    try:
        student, teacher_architecture = shapes.architectures(settings, dry=True)
    except hub.NotCachedError:  # only in a dry run, which has already printed a notice
        return
    ranks = layout.ranks
    adapters.for_backend(student, settings)
    rollout = RolloutLayout.of(settings, student, ranks) if settings.generates else None
    if settings.eval.only:
        return
    training = TrainLayout.of(settings, student, ranks, teacher_architecture)
    if teacher_architecture:
        TrainLayout.of_teacher(settings, teacher_architecture, ranks)
    if layout.device == "cuda":
        for problem in Fit(settings, layout, student, teacher_architecture).problems().values():
            console.notice(
                f"the run may not fit in memory: by estimate, {problem}; run `plan` with these settings to get a "
                "proposed change"
            )
    if training.replicas < ranks or training.ep > 1 or (rollout and rollout.replicas < ranks):
        console.notice(f"training with {training}" + (f"; generating with {rollout}" if rollout else ""))


def paths(settings: Training) -> list[Path]:
    """Return the existing paths that the ranks read, other than the run directory."""
    location = rewards.locate(settings.reward)
    named = [settings.data.chat_template, cache_folder(settings), location and location[0].parent]
    named += [source.path for source in hub_cache.models(settings).values()]
    for split in used_splits(settings):
        for spec in filter(os.path.isabs, sources.specs(settings.data, split)):
            named += [spec, *{file.parent for file in sources.local(spec, split) if str(file) != spec}]
    if hub_cache.environment(settings) and hub_cache.in_job(settings) == hub_cache.on_login_node(settings):
        named.append(hub_cache.in_job(settings))
    return [Path(path) for path in named if path and Path(path).is_absolute() and os.path.exists(path)]  # noqa: PTH110
