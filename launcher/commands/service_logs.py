"""`logs --service`: prints what one of a run's services has written."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path

from launcher import console
from launcher.commands.logs import MAX_LINE_BYTES, watch
from launcher.config import settings
from launcher.runs import Run, lines
from trainer.core.errors import UserError
from trainer.core.schema import suggest
from trainer.records import service_logs


def print_service_logs(run: Run, name: str, *, attempt: int | None, follow: bool, last: int | None) -> None:
    """Print a service's log over all attempts, or over one. Each line begins with its node."""
    stored = settings.load(run.config)
    known = {*getattr(stored, "services", ()), *(log.service for log in service_logs.listed(run.folder))}
    if name not in known:
        remedy = suggest(name, known) or (f"choose one of {', '.join(sorted(known))}" if known else "it has none")
        raise UserError(f"--service {name}: {run.name} has no such service; {remedy}")
    if attempt is not None and attempt > len(run.attempts()) + follow:
        raise UserError(f"--attempt {attempt}: {run.name} has had {len(run.attempts())} attempt(s)")
    read: dict[Path, int] = {}
    for watched in watch(run) if follow else [None]:
        logs = [
            log for log in service_logs.listed(run.folder) if log.service == name and attempt in (None, log.attempt)
        ]
        new = (line for log in logs for line in _new_lines(log, read, final=not watched or watched.ended))
        for line in new if last is None else deque(new, last):
            print(console.plain(line), flush=follow)
        last = None
    if not read:
        console.say(f"{run.name}: services.{name} has not been started, and has no log")


def _new_lines(log: service_logs.Log, read: dict[Path, int], final: bool) -> Iterator[str]:
    """Yield the lines after the position in `read`. An unfinished last line is held back until the `final` call."""
    try:
        stream = log.path.open("rb", lines.BLOCK_BYTES)
    except OSError as error:
        raise UserError(f"{log.path}: cannot be read ({error.strerror}); only the run's owner may read it") from None
    with stream:
        stream.seek(read.setdefault(log.path, 0))
        for line in lines.read(stream, MAX_LINE_BYTES):
            if line.finished or line.cut or final:
                read[log.path] = stream.tell()
                yield f"{log.node}: {line.text.decode(errors='replace').rstrip()}" + " [cut]" * line.cut
