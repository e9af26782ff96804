"""Continues from the newest checkpoint that is whole."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.batch.samples import Sample
from trainer.batch.state import State, Underway
from trainer.checkpoints import shards
from trainer.config import Config
from trainer.core.attempt import Attempt
from trainer.core.errors import StorageError
from trainer.records import catalog
from trainer.runtime.distributed import ControlGroup

if TYPE_CHECKING:
    from trainer.backends.base import Policy


@dataclass(frozen=True)
class StoredCheckpoint:
    path: Path
    manifest: dict[str, Any]
    index: shards.Index
    forked: bool  # it is another run's, and its settings need not be ours

    def load(self, policy: "Policy", data_fingerprint: str) -> State:
        state = State(**self.manifest["state"] | {"underway": Underway(**self.manifest["state"]["underway"])})
        if self.forked:
            state.gpu_seconds, state.underway = 0.0, Underway()
        if self.forked and self.manifest["data"] != data_fingerprint:
            state.position = 0
        shards.Reader(self.path, self.index).fill(policy.state(copies=True))
        policy.resume(state.optimizer_updates)
        return state

    def replaces(self, config: Config) -> Callable[[str], bool]:
        """Whether a tensor of the base model need not be read. A KL term needs them all, and a fork may freeze some."""
        if self.forked or config.algorithm.kl_coef:
            return lambda name: False
        return functools.partial(shards.Reader(self.path, self.index).holds, "weight")

    def samples(self, ids: set[int]) -> list[Sample]:
        return shards.read_samples(self.path, self.index, ids)


def find(config: Config, data_fingerprint: str, world: ControlGroup, attempt: Attempt) -> StoredCheckpoint | None:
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
        catalog.prune(own, config)
    return found


def _verified(path: Path, forked: bool, world: ControlGroup) -> StoredCheckpoint:
    manifest: dict[str, Any] = {}
    index: shards.Index = {}
    problem = None
    try:
        manifest, index = shards.verified(path, world.rank, world.size)
    except catalog.DamagedError as error:
        problem = str(error)
    if problem := world.broadcast(next(filter(None, world.gather(problem)), None)):
        raise catalog.DamagedError(problem)
    return StoredCheckpoint(path, manifest, index, forked)
