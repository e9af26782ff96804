"""The files that record a run in its directory. The batch script writes most of them; docs/runs.md has the format.

`status` reads a dozen files per run, so their paths are joined as text: pathlib would take longer than the reading.
"""

import contextlib
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.core import files
from trainer.core.errors import UserError

FORMAT = 1


@dataclass(frozen=True)
class Submission:
    """One job or process that was started for a run: a line of the file `jobs`."""

    job_id: str
    kind: str  # submitted, successor, or process (on `local` or with --here)
    host: str = ""
    pid: str = ""


@dataclass(frozen=True)
class Attempt:
    """One execution of a run's batch script, with its folder under attempts/."""

    folder: Path

    @property
    def number(self) -> int:
        return int(self.folder.name)

    @property
    def log(self) -> Path:
        return Path(self.log_name)

    @property
    def log_name(self) -> str:
        run, _, number = str(self.folder).rsplit("/", 2)
        return f"{run}/logs/attempt-{number}.log"

    def note(self, name: str = "attempt") -> dict[str, str]:
        """Return the values in one of the attempt's `key=value` files."""
        return files.read_note(f"{self.folder}/{name}")

    def notices(self) -> list[str]:
        return files.read_text(f"{self.folder}/notices").splitlines()


@dataclass(frozen=True)
class Run:
    """A run directory."""

    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def script(self) -> Path:
        return self.folder / "job.sbatch"

    @property
    def config(self) -> Path:
        return self.folder / "config.yaml"

    @property
    def completed(self) -> Path:
        return self.folder / "completed"

    def exists(self) -> bool:
        return os.path.isfile(f"{self.folder}/run.json")  # noqa: PTH113 - false, and no error, where we may not look

    def record(self) -> dict[str, Any]:
        """Return the contents of run.json."""
        path = f"{self.folder}/run.json"
        try:
            record = files.read_json(path)
            version = record["version"]
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path}: is damaged; restore it, or submit config.yaml as a new run") from None
        if version != FORMAT:
            raise UserError(f"{path}: has format {version}, from a later slurm-rl; upgrade to read it")
        return record

    def write_record(self, record: dict[str, Any]) -> None:
        files.write_json(self.folder / "run.json", {"version": FORMAT} | record)

    def submissions(self) -> list[Submission]:
        """Return the jobs and processes that were started for the run, oldest first."""
        lines = dict.fromkeys(files.read_text(f"{self.folder}/jobs").splitlines())
        return [Submission(*words) for line in lines if len(words := line.split()) in (2, 4)]

    def add(self, submission: Submission) -> None:
        if submission not in self.submissions():  # the script adds itself too, and may be quicker
            self.append("jobs", " ".join(filter(None, vars(submission).values())))

    def append(self, name: str, line: str) -> None:
        with (self.folder / name).open("a") as stream:
            stream.write(line + "\n")

    def attempts(self) -> list[Attempt]:
        try:
            names = os.listdir(f"{self.folder}/attempts")  # noqa: PTH208
        except OSError:
            return []
        return [Attempt(Path(f"{self.folder}/attempts/{name}")) for name in sorted(names) if name.isdigit()]

    def next_attempt(self) -> Attempt:
        last = max((attempt.number for attempt in self.attempts()), default=0)
        return Attempt(self.folder / "attempts" / f"{last + 1:04}")

    def is_running(self, process: Submission) -> bool | None:
        """Return whether a process still runs this run's script, or None if it was started on another host."""
        if process.host != socket.gethostname():
            return None
        try:
            words = Path(f"/proc/{process.pid}/cmdline").read_bytes().split(b"\0")
            return len(words) > 1 and self.script.samefile(os.fsdecode(words[1]))
        except OSError:
            return False

    @contextlib.contextmanager
    def submitting(self) -> Iterator[None]:
        """Hold a lock that keeps two `resume` commands from both queueing a job."""
        with (self.folder / ".submitting").open("a") as lock:
            with contextlib.suppress(OSError):  # a file system without locks; the script's own check still holds
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def event(kind: str, **details: Any) -> dict[str, Any]:
    """Return an entry for the history in run.json."""
    return {"event": kind, "time": int(time.time())} | details
