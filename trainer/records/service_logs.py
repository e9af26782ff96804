"""The names of the services' logs. Each copy of a service has one for each attempt."""

import re
from pathlib import Path
from typing import NamedTuple

from trainer.core.attempt import Attempt

FILE = re.compile(r"service-([\w-]+)\.(\d+)\.(.*)\.log")


class Log(NamedTuple):
    service: str
    attempt: int  # 0 if the run was started without the launcher
    node: str
    path: Path


def path(run_dir: Path, service: str, attempt: Attempt) -> Path:
    number = attempt.folder.name if attempt.folder and attempt.folder.name.isdecimal() else "0000"
    return run_dir / "logs" / f"service-{service}.{number}.{attempt.node}.log"


def listed(run_dir: Path) -> list[Log]:
    """Return a run's logs of services, in the order of their attempts."""
    matches = ((FILE.fullmatch(file.name), file) for file in (run_dir / "logs").glob("service-*.log"))
    return sorted(Log(match[1], int(match[2]), match[3], file) for match, file in matches if match)
