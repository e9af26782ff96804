"""Carries a node's compile caches to whichever node takes its place in a later attempt.

Each node compiles into a folder on its own disk, and has an archive of its own, so no two write one file.
"""

import os
import shutil
import tarfile
from pathlib import Path

from trainer.control.attempt import Attempt


class Compiled:
    """Only a node's first rank acts."""

    def __init__(self, run_dir: Path, attempt: Attempt) -> None:
        folder = os.environ.get("RL_CACHE_DIR")
        self._cache = Path(folder) if folder and attempt.local_rank == 0 else None
        self._archive, self._attempt = run_dir / f"compiled/node-{os.environ.get('NODE_RANK', 0)}.tar", attempt

    def fetch(self) -> None:
        """Before any rank starts an engine. A node that has compiled for this run keeps what it has."""
        if not (cache := self._cache) or not self._archive.exists() or any(cache.glob("*")):
            return
        try:
            with tarfile.open(self._archive) as archive:
                archive.extractall(cache, filter="tar")
        except (OSError, tarfile.TarError) as error:
            self._attempt.notice(f"{self._archive} cannot be unpacked ({error}), so kernels are compiled anew")
            shutil.rmtree(cache, ignore_errors=True)
            cache.mkdir(0o700, exist_ok=True)
            self._archive.unlink(missing_ok=True)

    def keep(self) -> None:
        """After a step, by which time nearly everything has been compiled. Once is enough."""
        cache, self._cache = self._cache, None
        if not cache or self._archive.exists() or not any(cache.glob("*")):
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
