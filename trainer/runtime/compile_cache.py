"""Saves each node's compile caches, for the node that has the same index in a later attempt.

Each node compiles into a folder on its local disk and has its own archive, so no two nodes write the same file.
"""

import os
import shutil
import tarfile
from pathlib import Path

from trainer.core.attempt import Attempt
from trainer.runtime.distributed import ControlGroup

# Where vLLM keeps a rank's compiled graph, under a hash of the model and the options.
GRAPHS = "vllm/torch_compile_cache/torch_aot_compile/*/rank_{rank}_0/model"


class CompileCache:
    """One node's compile caches and their archive in the run directory. The node's first rank does the copying."""

    def __init__(self, run_dir: Path, attempt: Attempt) -> None:
        folder = os.environ.get("RL_CACHE_DIR")
        self._folder = Path(folder) if folder else None
        self._cache = self._folder if attempt.local_rank == 0 else None
        self._archived: set[Path] = set()
        self._archive, self._attempt = run_dir / f"compiled/node-{os.environ.get('NODE_RANK', 0)}.tar", attempt

    def fetch(self) -> None:
        """Unpack the archive for this node's index. Call this before any rank starts an engine.

        A node that already has a cache needs the archive too, because it may have run other ranks in an earlier
        attempt.
        """
        if not (cache := self._cache) or not self._archive.exists():
            return
        try:
            with tarfile.open(self._archive) as archive:
                archive.extractall(cache, filter="tar")
                self._archived = {cache / name for name in archive.getnames()}
        except (OSError, tarfile.TarError) as error:
            self._attempt.notice(f"{self._archive} cannot be unpacked ({error}), so kernels are compiled anew")
            shutil.rmtree(cache, ignore_errors=True)
            cache.mkdir(0o700, exist_ok=True)
            self._archive.unlink(missing_ok=True)

    def drop_partial_graphs(self, world: ControlGroup) -> None:
        """Delete vLLM's compiled graphs that only some of the generating ranks have. Collective over those ranks.

        A rank that compiles may enter a collective that a rank with a cached graph skips, and both would wait forever.
        """
        own = self._folder.glob(GRAPHS.format(rank=world.rank)) if self._folder else ()
        graphs = {path.parents[1].name: path for path in own}
        holders = world.sum_by_name(dict.fromkeys(graphs, 1))
        for key, path in graphs.items():
            if holders[key] < world.size:
                path.unlink()

    def keep(self) -> None:
        """Archive the caches if they have new files. Call this after each step; only the first call does anything."""
        cache, self._cache = self._cache, None
        if not cache or self._archived.issuperset(cache.rglob("*")):
            return
        draft = self._archive.with_suffix(".draft")
        try:
            draft.parent.mkdir(exist_ok=True)
            with tarfile.open(draft, "w") as archive:
                archive.add(cache, ".")
            draft.rename(self._archive)
        except OSError as error:
            self._attempt.notice(f"{self._archive} cannot be written ({error}), so a new node would have to recompile")
            draft.unlink(missing_ok=True)

    def discard(self) -> None:
        """Delete the archives. Call this when the run is complete."""
        if self._attempt.rank == 0:
            shutil.rmtree(self._archive.parent, ignore_errors=True)
