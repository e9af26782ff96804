"""Describes a reward call that gave no score, and what its error says about the cause."""

import enum
import errno
import re
import socket
import traceback
from pathlib import Path
from typing import Self

MAX_CHARACTERS = 1000
UNREACHABLE = (errno.ECONNREFUSED, errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)
SAYS_UNAVAILABLE = re.compile(
    r"(?:^|http|status|code|error)\W*(429|503)\b|(service unavailable|connection refused|too many requests)", re.I
)


class Cause(enum.Enum):
    """What a fault says about its cause."""

    COMPUTING = "the call ran out of time while it was computing, and so was not waiting for a service"
    UNKNOWN = "nothing points to a service"
    SERVICE = "the call used a service, which may be away or may have failed on this one response"
    OUTAGE = "the error says that a service cannot be reached, or takes no requests"
    RESTART = "one of the job's own services was away during the call, and is back"


class Fault(str):
    """The message of a reward call that gave no score."""

    cause: Cause

    def __new__(cls, message: str, cause: Cause = Cause.UNKNOWN) -> Self:
        fault = super().__new__(cls, message[:MAX_CHARACTERS].encode(errors="backslashreplace").decode())
        fault.cause = cause
        return fault


def describe(error: BaseException, folder: Path | None, who: str = "the reward") -> str:
    """Return an exception's type and message, with the last line that it passed in the reward's `folder`."""
    name = type(error).__name__
    text = f"{name}: {error}" if str(error) else name
    if isinstance(error, SystemExit):
        text = f"{name}: {who} called sys.exit({error.code!r})"
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if folder and Path(each.filename).is_relative_to(folder) and not _library(each)]
    return text[: MAX_CHARACTERS - 200] + (f", at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else "")


def _library(frame: traceback.FrameSummary) -> bool:
    return "site-packages" in frame.filename or Path(frame.filename).is_relative_to(Path(__file__).parent)


def cause_of(error: BaseException, connected: bool = False, quoted: str = "") -> Cause:
    """Return what an exception, or one that led to it, says about a service.

    `connected` is whether the call opened a network connection. Words in a message count for nothing if they are also
    in `quoted`, the call's own arguments, because errors often quote the response.
    """
    errors = _chain(error)
    statuses = {status for each in errors if (status := _http_status(each))}
    if statuses & {429, 503} or any(_unreachable(each) or _says_unavailable(each, quoted) for each in errors):
        return Cause.OUTAGE
    if statuses:  # a service that refuses the request, as it does a wrong key, is not away
        return Cause.SERVICE if max(statuses) >= 500 or 408 in statuses else Cause.UNKNOWN
    return Cause.SERVICE if connected else Cause.UNKNOWN


def _chain(error: BaseException) -> list[BaseException]:
    errors = [error]
    for each in errors:
        linked = [each.__cause__, each.__context__, *(each.exceptions if isinstance(each, BaseExceptionGroup) else ())]
        errors += [other for other in linked if other is not None and not any(other is known for known in errors)]
    return errors


def _http_status(error: BaseException) -> int | None:
    """Return the status where openai, aiohttp and urllib put it, or where requests and httpx do."""
    owners = (error, getattr(error, "response", None))
    found = (getattr(owner, name, None) for owner in owners for name in ("status_code", "status"))
    return next((status for status in found if isinstance(status, int) and 400 <= status < 600), None)


def _unreachable(error: BaseException) -> bool:
    # A connection that is reset or broken is not proof, because one request can cause that.
    return type(error) in (ConnectionError, ConnectionRefusedError, socket.gaierror) or (
        isinstance(error, OSError) and error.errno in UNREACHABLE
    )


def _says_unavailable(error: BaseException, quoted: str) -> bool:
    found = SAYS_UNAVAILABLE.search(str(error))
    return bool(found and not isinstance(error, LookupError | ValueError) and (found[1] or found[2]) not in quoted)
