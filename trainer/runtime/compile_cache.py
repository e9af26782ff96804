"""Carries a node's compile caches to whichever node takes its place in a later attempt.

Each node compiles into a folder on its own disk, and has an archive of its own, so no two write one file.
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
    """A node's first rank packs and unpacks the caches."""

    def __init__(self, run_dir: Path, attempt: Attempt) -> None:
        folder = os.environ.get("RL_CACHE_DIR")
        self._folder = Path(folder) if folder else None
        self._cache = self._folder if attempt.local_rank == 0 else None
        self._archived: set[Path] = set()
        self._archive, self._attempt = run_dir / f"compiled/node-{os.environ.get('NODE_RANK', 0)}.tar", attempt

    def fetch(self) -> None:
        """Unpack this place's archive, before any rank starts an engine.

        A node that already has a cache needs it too: in an earlier attempt it may have held other ranks.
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
        """Delete vLLM's compiled graphs that only some of the generating ranks have. All of them call it together.

        A rank that compiles may enter a collective that a rank with a cached graph skips, and both would wait for ever.
        """
        own = self._folder.glob(GRAPHS.format(rank=world.rank)) if self._folder else ()
        graphs = {path.parents[1].name: path for path in own}
        holders = world.sum_by_name(dict.fromkeys(graphs, 1))
        for key, path in graphs.items():
            if holders[key] < world.size:
                path.unlink()

    def keep(self) -> None:
        """Pack the caches if they have new files. Call it after each step: it acts only after the attempt's first."""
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
            self._attempt.notice(f"{self._archive} cannot be written ({error}), so another node would compile anew")
            draft.unlink(missing_ok=True)

    def discard(self) -> None:
        """When the run is complete."""
        if self._attempt.rank == 0:
            shutil.rmtree(self._archive.parent, ignore_errors=True)
