"""Lists and prunes the checkpoints in a folder, and reads and checks their manifests.

A checkpoint is written under a name that starts with a dot, and takes its real name only when it is complete.
"""

import contextlib
import json
import math
import re
import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from trainer.config import Config
from trainer.core import files, secrets
from trainer.core.errors import StorageError, UserError
from trainer.models import hub
from trainer.records import followers

FORMAT = 1
UNSET = "(not set)"
WEIGHTS_ONLY = "weights_only"  # the key that marks the manifest of a snapshot
# The beginnings of the settings that decide which responses are started, and how they are generated.
GENERATION = (
    *("algorithm.dynamic_sampling", "algorithm.prompts_per_", "algorithm.samples_per_prompt", "data.", "environment"),
    *("model.max_positions", "rollout.", "tools", "agent", "train.routing_replay"),
)
NAME = re.compile(r"step-(\d+)(?:\+(\d+))?")


class DamagedError(Exception):
    """A checkpoint's file is missing or fails its checksum."""


def name_of(step: int, stage: int) -> str:
    """Return a checkpoint's name: `step-000012` is the end of step 12, and `step-000012+3` is stage 3 of step 13."""
    return f"step-{step:06}" + (f"+{stage}" if stage else "")


def position_of(path: Path) -> tuple[int, int]:
    """Return the step and the stage of a checkpoint."""
    match = NAME.fullmatch(path.name)
    assert match
    return int(match[1]), int(match[2] or 0)


def listed(folder: Path) -> list[Path]:
    """Return the checkpoints in a folder, the newest first."""
    return sorted((path for path in folder.glob("step-*") if NAME.fullmatch(path.name)), key=position_of, reverse=True)


def newest_step(run_dir: Path) -> int | None:
    """Return the last finished step in any of a run's checkpoints, or None if it has none."""
    return max(
        (position_of(path)[0] for name in ("checkpoints", "fork") for path in listed(run_dir / name)), default=None
    )


def check_none_lost(run_dir: Path) -> None:
    """Refuse to start a run again from its beginning if it has saved steps, since that would replace its results."""
    steps = [files.read_note(path).get("step", "") for path in run_dir.glob("attempts/*/saved")]
    saved = max((int(step) for step in steps if step.isdecimal()), default=0)
    if saved and not listed(run_dir / "checkpoints"):
        raise StorageError(
            f"{run_dir.name}: had saved step {saved}, but {run_dir / 'checkpoints'} now holds no checkpoint, so it "
            "would start again and replace its results; restore the checkpoint, or submit a new run"
        )


def best(folder: Path, metric: str) -> list[Path]:
    """Return the end-of-step checkpoints that have this metric, the best first. In a tie the earlier one wins."""
    return ranked(reversed(listed(folder)), metric)


def ranked(checkpoints: Iterable[Path], metric: str) -> list[Path]:
    """Return the same as `best` for these checkpoints. In a tie they keep their order."""
    values = {}
    for path in checkpoints:
        with contextlib.suppress(DamagedError):
            value = read_manifest(path)["state"]["evaluation"].get(metric, math.nan)
            if position_of(path)[1] == 0 and not math.isnan(value):
                values[path] = value if metric.endswith("/loss") else -value
    return sorted(values, key=values.__getitem__)


def prune(folder: Path, config: Config) -> None:
    """Remove all but the newest, the best and those that other runs need, and whatever an interrupted save has left."""
    keep, keep_best = config.checkpoint.keep, config.checkpoint.keep_best
    every = listed(folder)
    kept = every[:keep]
    if keep > 1 and all(position_of(path)[1] for path in kept):  # only a step's end can be exported or forked
        kept[-1:] = [path for path in every if not position_of(path)[1]][:1] or kept[-1:]
    kept += [folder / name_of(step, 0) for step in followers.needed_steps(folder.parent)]
    for old in set(every).difference(kept, best(folder, config.best_metric)[:keep_best] if keep_best else ()):
        old.rename(old.with_name(f".{old.name}.old"))
    remove_leftovers(folder)


def remove_leftovers(folder: Path) -> None:
    for leftover in folder.glob(".step-*"):
        shutil.rmtree(leftover, ignore_errors=True)


def checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as stream:
        while block := stream.read(1 << 24):
            value = zlib.crc32(block, value)
    return value


def commit(draft: Path, target: Path, manifest: dict[str, Any], index: dict[str, Any]) -> None:
    """Complete a checkpoint whose other files are on the disk, and give it its name. It replaces any of that name."""
    files.write_json(draft / "index.json", index)
    write_manifest(draft, manifest | {"index_crc32": checksum(draft / "index.json")})
    files.sync(draft)
    old = target.with_name(f".{target.name}.old")
    if target.exists():
        shutil.rmtree(old, ignore_errors=True)
        target.rename(old)
    draft.rename(target)
    files.sync(target.parent)
    shutil.rmtree(old, ignore_errors=True)


def verified(folder: Path, rank: int = 0, ranks: int = 1) -> tuple[dict[str, Any], dict[str, Any]]:
    """Check the checksums of this rank's share of the files, and return the manifest and the index."""
    manifest = read_manifest(folder)
    _verify(folder / "index.json", manifest["index_crc32"])
    index = files.read_json(folder / "index.json")
    for name in sorted(index, key=lambda name: name.endswith(".json"))[rank::ranks]:
        _verify(folder / name, index[name]["crc32"])
    return manifest, index


def _verify(file: Path, expected: int) -> None:
    if not file.exists():
        raise DamagedError(f"{file.name} is missing")
    if checksum(file) != expected:
        raise DamagedError(f"{file.name} fails its checksum")


def write_manifest(folder: Path, content: dict[str, Any]) -> None:
    content = {"version": FORMAT} | content
    files.write_json(folder / "manifest.json", content | {"crc32": _checksum_of(content)})


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        content = dict(json.loads((folder / "manifest.json").read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        raise DamagedError("manifest.json is missing or unreadable") from None
    if content.pop("crc32", None) != _checksum_of(content):
        raise DamagedError("manifest.json fails its checksum")
    if content["version"] != FORMAT:
        raise StorageError(f"{folder}: has format {content['version']}, from a later slurm-rl; upgrade to read it")
    return content


def _checksum_of(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def check_forks(manifest: dict[str, Any], config: Config) -> None:
    """Check that a fork trains the same tensors as its source, because a checkpoint holds only those."""
    trained, wanted = manifest["settings"], config.identity()
    if manifest.get(WEIGHTS_ONLY) and not config.eval.only:
        raise UserError(
            f"from={config.fork}: step {manifest['state']['step']} is a weights-only snapshot, without the optimizer "
            "state that a fork needs; `export` it, and start a new run with that folder as model.path"
        )
    source = trained["model.path"]
    in_place = hub.looks_like_id(source) or Path(source).exists() or followers.unwritten_export(source)
    if source != config.model.path and in_place:  # else it was moved
        raise UserError(
            f"model.path={config.model.path}: the checkpoint brings the weights of {source}; remove one of the two"
        )
    if not config.eval.only:
        _check_vision(trained, config)
    for key in (
        "train.backend",
        "lora.rank",
        "lora.alpha",
        "lora.targets",
        "train.freeze_router",
        "train.freeze_vision",
    ):
        if (before := trained.get(key, _default(key))) != wanted[key]:
            raise UserError(
                f"{key}={wanted[key]}: the checkpoint holds what was trained with {before}; keep that, or start "
                "a new run with the other's hf/ folder as model.path"
            )


def _check_vision(trained: dict[str, Any], config: Config) -> None:
    if config.model.sees and trained.get("model.vision") != "always":
        raise UserError(
            "model.vision=always, which rows with images imply: the checkpoint was trained on text alone, without the "
            "vision encoder; `eval` can evaluate it on images, and to train on them, start a new run with its export "
            "as model.path"
        )
    if not config.model.sees and trained.get("model.vision") == "always":
        raise UserError("model.vision=auto: the checkpoint was trained with the vision encoder; set it to always")


def changed_generation(manifest: dict[str, Any], config: Config, data_fingerprint: str) -> str | None:
    """Return a setting that keeps a fork from continuing the responses that its source has started, if there is one."""
    if manifest["data"] != data_fingerprint:
        return "data.train"
    trained, wanted = secrets.masked(manifest["settings"]), secrets.masked(config.identity())
    keys = sorted(key for key in trained.keys() | wanted.keys() if key.startswith(GENERATION))
    return next((key for key in keys if trained.get(key, _default(key)) != wanted.get(key, _default(key))), None)


def check_continues(manifest: dict[str, Any], config: Config, data_fingerprint: str) -> None:
    """Check that the settings and the data are those with which the checkpoint was trained, and name any difference.

    A setting that the manifest lacks did not exist when it was written, and counts as its default.
    """
    step = manifest["state"]["step"]
    fork = f"restore it, or fork the run with `submit from={config.name}@{step}`"
    if manifest["data"] != data_fingerprint:
        if names := [entry.name for entry in config.data.entries("train")]:
            raise UserError(
                f"data.train: the content, names or order of its sources ({', '.join(names)}) have changed since the "
                f"run trained on them; {fork}"
            )
        raise UserError(f"data.train={config.data.train}: its content has changed since the run trained on it; {fork}")
    trained, wanted = secrets.masked(manifest["settings"]), secrets.masked(config.identity())  # a secret may be renewed
    _check_vision(trained, config)
    # A key of the manifest alone no longer affects training, unless it is in a free-form dict, a source or a service.
    keys = wanted.keys() | {key for key in trained if "_kwargs." in key or key.startswith(("data.train.", "services."))}
    for key in sorted(keys, key=lambda key: (key == "train.steps", key)):
        before, now = trained.get(key, _default(key)), wanted.get(key, UNSET)
        if before != now:
            why = f" (the {config.train.schedule} schedule depends on it)" if key == "train.steps" else ""
            raise UserError(f"{key}={now}: the run has trained with {before}{why}; {fork}")
    begun = step + any(manifest["state"]["underway"].values())
    if config.train.steps < begun:
        raise UserError(
            f"train.steps={config.train.steps}: the run has already reached step {begun}; give at least that"
        )


def _default(key: str) -> Any:
    """Return the default of a dotted setting, as a manifest would store it."""
    section: Any = Config
    for name in key.split("."):
        fields: dict[str, Any] = getattr(section, "model_fields", {})
        if name not in fields:
            return UNSET
        field = fields[name]
        section = field.annotation
    return UNSET if field.is_required() else to_jsonable_python(field.get_default(call_default_factory=True))
