"""This process's place in the job, and the notes that it leaves for whoever started it.

Everything comes from the environment, so `torchrun -m trainer CONFIG` works too: no notes are then kept.
"""

import contextlib
import os
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from trainer.core import files

EXIT_STOPPED = 75  # EX_TEMPFAIL: saved, and asking for another attempt


@dataclass(frozen=True)
class Attempt:
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    node: str = ""
    folder: Path | None = None
    reward_snapshot: Path | None = None

    @classmethod
    def from_environment(cls) -> Self:
        def path(name: str) -> Path | None:
            return Path(os.environ[name]) if os.environ.get(name) else None

        return cls(
            rank=int(os.environ.setdefault("RANK", "0")),
            ranks=int(os.environ.setdefault("WORLD_SIZE", "1")),
            local_rank=int(os.environ.setdefault("LOCAL_RANK", "0")),
            node=os.environ.get("RL_NODE") or socket.gethostname(),
            folder=path("RL_ATTEMPT_DIR"),
            reward_snapshot=path("RL_REWARD_SNAPSHOT"),
        )

    def say(self, text: str, speaks: bool = False) -> None:
        """On rank 0, and on one that `speaks` for the generating side."""
        if self.rank == 0 or speaks:
            print(f"{time.strftime('%H:%M:%S')} {text}", flush=True)

    def log(self, text: str) -> None:
        """A detail for the log alone: `--follow` repeats only lines that start with the time."""
        if self.rank == 0:
            print(text, flush=True)

    def notice(self, text: str) -> None:
        """Something that the user must see: `status` and `--follow` repeat it."""
        self.say(f"notice: {text}")
        if self.rank == 0 and self.folder:
            with contextlib.suppress(OSError), (self.folder / "notices").open("a") as notices:
                notices.write(" ".join(text.splitlines()) + "\n")

    def note(self, name: str, *, replace: bool = True, **fields: Any) -> None:
        if self.folder:
            try:
                files.write_note(self.folder / name, fields, replace=replace)
            except OSError as error:
                print(f"cannot write {self.folder / name}: {error}", file=sys.stderr)

    def fail(self, cause: str, error: str, **where: Any) -> None:
        """Only the first failure of an attempt is kept."""
        self.note("failure", replace=False, cause=cause, error=error, **{"rank": self.rank, "node": self.node} | where)

    def limits(self) -> dict[str, float]:
        """`end_time` (Unix time at which the attempt is killed) and `grace` (seconds from a signal to the kill)."""
        note = files.read_note(self.folder / "limits") if self.folder else {}
        return {key: float(value) for key, value in note.items() if value.isdigit()}
