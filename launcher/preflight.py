"""Finds before the queue what would otherwise fail in the job."""

import importlib.util
import os
import platform
import shutil
import sys
from pathlib import Path

from launcher import console, slurm
from launcher.layout import Layout, Mode
from launcher.profiles import VARIABLE
from launcher.settings import Command, Settings, Training
from trainer import allocator, models, rewards
from trainer.config import Model, Rollout
from trainer.data import open_split
from trainer.errors import UserError
from trainer.models import adapters, hub
from trainer.parallel import RolloutLayout, TrainLayout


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
    if isinstance(settings, Command):
        _program(settings, mode)
    else:
        if ":" in path:
            raise UserError(f"name or runs_dir: Python cannot import from {path}, which has a `:`; rename it")
        _device(settings, layout)
        if layout.device == "cuda":
            allocator.check({**os.environ, **cluster.env})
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


def data(settings: Training) -> str:
    """Reads every row. Returns the training data's fingerprint."""
    training = open_split(settings, "train")
    held_out = settings.data.held_out
    for dataset in (training, *([open_split(settings, "eval")] if held_out else [])):
        if settings.reward in rewards.BUILT_IN and dataset.unanswered:
            raise UserError(
                f"reward={settings.reward}: needs a ground truth, but {dataset.unanswered} has none; "
                "add an `answer` column, or give a reward of your own"
            )
    return training.fingerprint


def model(settings: Training, *, dry: bool) -> Training:
    """Checks the model's config. Returns the settings with a hub model's revision pinned to a commit."""
    source = settings.model
    if hub.looks_like_id(source.path):
        config_file = _hub_config(source, dry)
        if config_file is None:
            return settings
        settings = settings.model_copy(
            update={"model": source.model_copy(update={"revision": config_file.parent.name})}
        )
    else:
        config_file = Path(source.path) / "config.json"
        if not config_file.parent.is_dir():
            raise UserError(
                f"model.path={source.path}: no such folder; give a model's folder, or a hub id (OWNER/NAME)"
            )
        if source.revision:
            raise UserError(f"model.revision={source.revision}: model.path is a folder, which has none; drop it")
    architecture = models.describe(config_file, source.path)
    architecture.check_length(settings.data.max_prompt_tokens, settings.rollout.max_new_tokens)
    if not hub.looks_like_id(source.path):
        hub.weight_files(config_file.parent, source.path)
    return settings


def parallelism(settings: Training, ranks: int) -> None:
    """Checks both layouts and the adapters against the model, whose config `model` has fetched."""
    source = settings.model
    config_file = Path(source.path) / "config.json"
    if hub.looks_like_id(source.path):
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(source.path, "config.json", revision=source.revision)
        if not isinstance(cached, str):  # only in a dry run, which has said so
            return
        config_file = Path(cached)
    architecture = models.describe(config_file, source.path)
    adapters.describe(architecture, settings.lora)
    training = TrainLayout.of(settings, architecture, ranks)
    rollout = RolloutLayout.of(settings, architecture, ranks)
    if training.replicas < ranks or training.ep > 1 or rollout.replicas < ranks:
        console.notice(f"training with {training}; generating with {rollout}")


def _hub_config(source: Model, dry: bool) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(source.path, "config.json", revision=source.revision, local_files_only=dry))
    except (errors.HfHubHTTPError, errors.EntryNotFoundError, errors.HFValidationError) as error:
        if dry:
            console.notice(f"model.path={source.path} is not in the hub's cache, so a dry run does not check it")
            return None
        at = f" at model.revision={source.revision}" if source.revision else ""
        raise UserError(
            f"model.path={source.path}: is no folder here, and cannot be fetched from the hub{at} "
            f"({type(error).__name__}); check the name, the network and `hf auth login`"
        ) from None


def paths(settings: Training) -> list[Path]:
    """What the ranks read, besides the run directory."""
    location = rewards.locate(settings.reward)
    named = [settings.data.train, settings.data.eval, settings.model.path, location and location[0].parent]
    if hub.looks_like_id(settings.model.path) and settings.cluster.container.image:
        named.append(hub_cache(settings))
    return [Path(path) for path in named if path and Path(path).is_absolute() and Path(path).exists()]


def hub_cache(settings: Training) -> str:
    from huggingface_hub import constants

    env = settings.cluster.env
    return env.get("HF_HUB_CACHE") or (f"{env['HF_HOME']}/hub" if "HF_HOME" in env else constants.HF_HUB_CACHE)
