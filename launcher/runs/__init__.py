"""The files that record a run in its directory. The batch script writes most of them; docs/runs.md has the format.

`status` reads a dozen files per run, so their paths are joined as text: pathlib would take longer than the reading.
"""

import contextlib
import fcntl
import os
import re
import shlex
import socket
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from trainer.core import files
from trainer.core.errors import UserError

FORMAT = 1
JOB_ID = r"[1-9][0-9]{0,9}(_[0-9]{1,9})?|local-[0-9]{1,9}"
JOBS_LINE = re.compile(rf"({JOB_ID}) (submitted|successor|process \S+ [1-9][0-9]{{0,8}})")
# The forms of the values in an attempt's notes that are not free text. Any other value is damaged.
NOTE_VALUES = {"job": re.compile(JOB_ID), "seconds_left": re.compile(r"[0-9]{1,10}(\.[0-9]+)?(e-[0-9]+)?")}
NOTE_VALUES |= dict.fromkeys(
    ("start", "end", "suspended", "ranks", "service_gpus", "restart", "rank", "pid", "step", "stage", "first_step"),
    re.compile(r"[0-9]{1,10}"),
)
# More than the batch script sets aside for its records.
NEEDED_BYTES = 1 << 18


class InterruptError(UserError):
    """A signal ended the submission of a run, and nothing is queued."""


class _Record(dict[str, Any]):
    """The contents of run.json. A key that a command needs and does not find is reported as damage."""

    path: str

    def __missing__(self, key: str) -> NoReturn:
        raise _damaged(self.path)


def _damaged(path: str) -> UserError:
    return UserError(f"{path}: is damaged; restore it, or submit config.yaml as a new run")


def _is_sound(record: dict[str, Any]) -> bool:
    """Return whether the keys that the record has hold values of the right types."""
    match {"cluster": "", "steps": None, "history": [{"time": 0}], "workdir": "", "code": 1, "gates": []} | record:
        case {
            "cluster": str(),
            "steps": int() | None,
            "history": [{"time": int() | float()}, *_],
            "workdir": str(workdir),
            "code": int(),
            "gates": [*gates],
        }:
            return "\0" not in workdir and all(isinstance(gate, str) for gate in gates)
    return False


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
        """Return the values in one of the attempt's `key=value` files, without those that are damaged."""
        values = files.read_note(f"{self.folder}/{name}").items()
        return {key: value for key, value in values if key not in NOTE_VALUES or NOTE_VALUES[key].fullmatch(value)}

    def notices(self) -> list[str]:
        return files.read_lines(f"{self.folder}/notices")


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

    @property
    def disk_full(self) -> Path:
        """The flag that the batch script leaves when the disk is too full for it to write anything else."""
        return self.folder / "disk-full"

    def exists(self) -> bool:
        return os.path.isfile(f"{self.folder}/run.json")  # noqa: PTH113 - false, and no error, where we may not look

    def record(self) -> dict[str, Any]:
        """Return the contents of run.json, or raise a UserError if it cannot be used."""
        path = f"{self.folder}/run.json"
        try:
            with open(path, "rb") as stream:  # noqa: PTH123
                values = next(files.parse_rows([stream.read(files.MAX_RECORD_BYTES)]), {})
        except OSError as error:
            raise UserError(f"{path}: cannot be read ({error.strerror}); check that the run is still there") from None
        if isinstance(version := values.get("version"), int) and version > FORMAT:
            raise UserError(f"{path}: has format {version}, from a later slurm-rl; upgrade to read it")
        if version != FORMAT or not _is_sound(values):
            raise _damaged(path)
        record = _Record(values)
        record.path = path
        return record

    def write_record(self, record: dict[str, Any]) -> None:
        files.write_json(self.folder / "run.json", {"version": FORMAT} | record)

    def submissions(self) -> list[Submission]:
        """Return the jobs and processes that were started for the run, oldest first.

        If the list is damaged, the job of the newest attempt is taken from that attempt's note.
        """
        lines = dict.fromkeys(files.read_lines(f"{self.folder}/jobs"))
        found = [Submission(*line.split()) for line in lines if JOBS_LINE.fullmatch(line)]
        if len(found) < max(len(lines), 1):
            note = next((attempt.note() for attempt in reversed(self.attempts())), {})
            if "job" in note and all(entry.job_id != note["job"] for entry in found):
                process = ("process", note.get("nodes", ""), note["pid"]) if "pid" in note else ("submitted",)
                found.append(Submission(note["job"], *process))
        return found

    def has_job(self, job_id: str) -> bool:
        return any(entry.job_id == job_id for entry in self.submissions())

    def submitted_at(self) -> Path | None:
        """Return where the run was when it was last submitted or resumed. Its jobs know only that path."""
        for line in files.read_lines(self.script):
            if line.startswith("rl_run="):
                with contextlib.suppress(ValueError):
                    return Path("".join(shlex.split(line.removeprefix("rl_run="))))
        return None

    def remove_link(self) -> None:
        """Remove the link that the batch script has left at the old path of a run that was moved while it ran."""
        if (flag := self.folder / "linked").exists():
            flag.unlink(missing_ok=True)
            if (link := self.submitted_at()) and link.is_symlink():
                link.unlink(missing_ok=True)

    def check_space(self) -> None:
        """Raise an OSError if the disk is too full for an attempt to begin."""
        try:
            with tempfile.TemporaryFile(dir=self.folder) as probe:
                probe.write(os.urandom(NEEDED_BYTES))
                probe.flush()
                os.fsync(probe.fileno())
        except OSError as error:
            error.filename = str(self.folder)
            raise

    def add(self, submission: Submission) -> None:
        if submission not in self.submissions():  # the script adds itself too, and may be quicker
            self.append("jobs", " ".join(filter(None, vars(submission).values())))

    def append(self, name: str, line: str) -> None:
        files.append_line(self.folder / name, line)

    def attempts(self) -> list[Attempt]:
        try:
            names = os.listdir(f"{self.folder}/attempts")  # noqa: PTH208
        except OSError:
            return []
        return [Attempt(Path(f"{self.folder}/attempts/{name}")) for name in sorted(names) if name.isdecimal()]

    def next_attempt(self) -> Attempt:
        last = max((attempt.number for attempt in self.attempts()), default=0)
        return Attempt(self.folder / "attempts" / f"{last + 1:04}")

    def is_running(self, process: Submission) -> bool | None:
        """Return whether a process still runs this run's script, or None if it was started on another host."""
        if process.host != socket.gethostname():
            return None
        try:
            words = Path(f"/proc/{process.pid}/cmdline").read_bytes().split(b"\0")
        except OSError:
            return False
        # bash keeps its script open as file 255, which identifies it after the run has been moved.
        for path in (*map(os.fsdecode, words[1:2]), f"/proc/{process.pid}/fd/255"):
            with contextlib.suppress(OSError):
                if self.script.samefile(path):
                    return True
        return False

    @contextlib.contextmanager
    def submitting(self) -> Iterator[None]:
        """Hold a lock that keeps two `resume` commands from both queueing a job."""
        self.check_space()  # before anything is changed that could then not be restored
        with (self.folder / ".submitting").open("a") as lock:
            with contextlib.suppress(OSError):  # a file system without locks; the script's own check still holds
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def event(kind: str, **details: Any) -> dict[str, Any]:
    """Return an entry for the history in run.json."""
    return {"event": kind, "time": int(time.time())} | details
