"""Keeps users' HTTP clients from sending requests for this node to a site's proxy."""

import os

LOOPBACK = "127.0.0.1"


def exempt_loopback() -> None:
    """Add loopback to `no_proxy`, for this process and those that it starts. A proxy cannot reach it."""
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if exempt != "*" and LOOPBACK not in exempt.split(","):
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), f"{exempt},{LOOPBACK}".lstrip(",")))
