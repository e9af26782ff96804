"""Parses Slurm's time limits, and formats durations."""

import re

FORMS = "minutes, M:S, H:M:S, D-H, D-H:M or D-H:M:S, such as 4:00:00"


def seconds(limit: str) -> int | None:
    """Return a Slurm time limit in seconds, or None for no limit. Raises ValueError if it is not valid."""
    if limit.lower() in ("unlimited", "infinite"):
        return None
    match = re.fullmatch(r"(?:([0-9]{1,5})-)?([0-9]{1,7}(?::[0-9]{1,5}){0,2})", limit)
    if not match:
        raise ValueError(f"is not a Slurm time; write {FORMS}")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    total = 86400 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
    if not total:
        raise ValueError("leaves no time to run; give a longer limit, or `unlimited`")
    return total


def checked(limit: str) -> str:
    """Return `limit` unchanged if it is a valid Slurm time limit."""
    seconds(limit)
    return limit


def readable(total: float) -> str:
    """Format seconds as in `4h 00m`, `30m 00s` or `5s`."""
    minutes, rest = divmod(round(total), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {rest:02}s" if minutes else f"{rest}s"
