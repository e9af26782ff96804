"""This process's rank in the job, and the notes that it leaves for the batch script and the launcher.

Everything comes from environment variables, so `torchrun -m trainer CONFIG` works too. No notes are written then.
"""

import contextlib
import os
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from trainer.core import files, secrets

EXIT_STOPPED = 75  # EX_TEMPFAIL: the trainer has saved its state, and asks for another attempt


@dataclass(frozen=True)
class Attempt:
    """One rank's view of an attempt, which is one execution of the run's job."""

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

    def say(self, text: str, on_this_rank: bool = False) -> None:
        """Print a line with the time. Only rank 0 prints, unless `on_this_rank` is set."""
        if self.rank == 0 or on_this_rank:
            print(f"{time.strftime('%H:%M:%S')} {secrets.mask(text)}", flush=True)

    def log(self, text: str) -> None:
        """Print a line on rank 0 for the log only. `--follow` shows only the lines that start with the time."""
        if self.rank == 0:
            print(text, flush=True)

    def notice(self, text: str) -> None:
        """Print and record something that the user must see. `status` and `--follow` repeat it."""
        self.say(f"notice: {text}")
        if self.rank == 0 and self.folder:
            with contextlib.suppress(OSError), (self.folder / "notices").open("a") as notices:
                notices.write(" ".join(secrets.mask(text).splitlines()) + "\n")

    def note(self, name: str, *, replace: bool = True, **fields: Any) -> None:
        """Write `fields` to the note `name` in the attempt's folder, if there is one. A failure is only printed."""
        if self.folder:
            try:
                files.write_note(self.folder / name, fields, replace=replace)
            except OSError as error:
                print(f"cannot write {self.folder / name}: {error}", file=sys.stderr)

    def fail(self, cause: str, error: str, **where: Any) -> None:
        """Record why the attempt failed, unless a failure is already recorded."""
        self.note(
            "failure",
            replace=False,
            cause=cause,
            error=secrets.mask(error),
            **{"rank": self.rank, "node": self.node} | where,
        )

    def limits(self) -> dict[str, float]:
        """Return `end_time` (the Unix time when the attempt is killed) and `grace` (seconds from signal to kill)."""
        note = files.read_note(self.folder / "limits") if self.folder else {}
        return {key: float(value) for key, value in note.items() if value.isdecimal()}
