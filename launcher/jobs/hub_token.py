"""Finds the user's token for the Hugging Face hub. Only its path is ever written into a run."""

import contextlib
import os
from pathlib import Path

from launcher.config.profiles import Profile
from launcher.jobs import container


def of_shell() -> Path | None:
    """Return the file in which `hf auth login` has stored a token for this shell, if there is one."""
    from huggingface_hub import constants

    return Path(constants.HF_TOKEN_PATH).absolute() if os.access(constants.HF_TOKEN_PATH, os.R_OK) else None


def of_profile(cluster: Profile) -> str | None:
    """Return the token that the ranks will find through `cluster.env`, if they will use it and it can be read here."""
    path = cluster.env.get("HF_TOKEN_PATH") or (cluster.env.get("HF_HOME") and f"{cluster.env['HF_HOME']}/token")
    if path and not os.environ.get("HF_TOKEN"):
        with contextlib.suppress(OSError):
            return Path(os.path.expandvars(container.outside(cluster.container, path))).expanduser().read_text().strip()
    return None
