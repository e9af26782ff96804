"""Continues from the newest checkpoint that is whole."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer import files
from trainer.checkpoints import catalog, shards
from trainer.config import Config
from trainer.control.attempt import Attempt
from trainer.control.world import World
from trainer.errors import StorageError
from trainer.policy.megatron import Policy
from trainer.samples import Sample
from trainer.state import State, Underway


@dataclass(frozen=True)
class Found:
    path: Path
    manifest: dict[str, Any]
    index: shards.Index
    forked: bool  # it is another run's, and its settings need not be ours

    def load(self, policy: Policy, data_fingerprint: str, sample_ids: set[int]) -> tuple[State, list[Sample]]:
        state = State(**self.manifest["state"])
        if state.underway:
            state.underway = Underway(**self.manifest["state"]["underway"])
        if self.forked and self.manifest["data"] != data_fingerprint:
            state.position = 0
        shards.read_tensors(self.path, self.index, policy.state(copies=True))
        policy.optimizer.resume(state.optimizer_updates)
        return state, shards.read_samples(self.path, self.index, sample_ids)


def find(config: Config, data_fingerprint: str, world: World, attempt: Attempt) -> Found | None:
    """All ranks call this together, and share out the reading. Damaged checkpoints are named and set aside."""
    own, fork = config.run_dir / "checkpoints", config.run_dir / "fork"
    candidates = world.broadcast(catalog.listed(own) + catalog.listed(fork))
    damaged: dict[Path, str] = {}
    found = None
    for path in candidates:
        try:
            found = _verified(path, path.parent == fork, world)
            break
        except catalog.DamagedError as error:
            damaged[path] = f"checkpoint {path} is damaged: {error}"
    if damaged and not found:
        raise StorageError(
            f"{'; '.join(damaged.values())}. No other is left; restore one, or delete them to start over"
        )
    if found and found.forked:
        catalog.check_forks(found.manifest, config)
    elif found:
        catalog.check_continues(found.manifest, config, data_fingerprint)
    if world.rank == 0:
        for path, problem in damaged.items():
            aside = path.rename(path.with_name(f"damaged-{path.name}-{int(time.time())}"))
            attempt.notice(f"{problem}. It is now {aside.name}, and the one before it is used")
        catalog.prune(own, config.checkpoint.keep)
    return found


def _verified(path: Path, forked: bool, world: World) -> Found:
    manifest: dict[str, Any] = {}
    index: shards.Index = {}
    try:
        manifest = catalog.read_manifest(path)
        problem = shards.first_damaged(path, {"index.json": manifest["index_crc32"]})
        if problem is None:
            index = files.read_json(path / "index.json")
            share = sorted(index, key=lambda name: name.endswith(".json"))[world.rank :: world.size]
            problem = shards.first_damaged(path, {name: index[name]["crc32"] for name in share})
    except catalog.DamagedError as error:
        problem = str(error)
    if problem := world.broadcast(next(filter(None, world.gather(problem)), None)):
        raise catalog.DamagedError(problem)
    return Found(path, manifest, index, forked)
