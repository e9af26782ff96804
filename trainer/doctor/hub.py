"""Checks a node's access to the Hugging Face hub and to the hub's cache.

Problems here are only warnings, because a run whose model and data are local files needs neither.
"""

import os
import shutil
import tempfile
from pathlib import Path

from huggingface_hub import constants, get_session

from trainer.records.findings import Finding, not_applicable, passed, warned

PUBLIC_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TIMEOUT_SECONDS = 10
MIN_FREE_BYTES = 1 << 30
# These statuses still show that a hub was reached: a mirror may lack the model, need a token, or limit the rate.
HUB_ERRORS = (401, 404, 429)
OTHER_CACHE = "set cluster.env.HF_HUB_CACHE to a folder that the login node and all nodes share"


def check_cache(mark: str) -> Finding:
    """Check that the cache can be used. `mark` names a file that the login node has put there, if it could."""
    cache = Path(constants.HF_HUB_CACHE)
    # os.path.exists returns False, instead of raising, if permission is denied.
    shared = bool(mark) and os.path.exists(cache / mark)  # noqa: PTH110
    if constants.HF_HUB_OFFLINE:
        if mark and not shared:
            return warned(f"{cache} is not the folder into which the login node fetches", OTHER_CACHE)
        if not os.access(cache, os.R_OK | os.X_OK):
            return warned(f"{cache} cannot be read", OTHER_CACHE)
        return passed(f"{cache} can be read" + ", and the login node shares it" * shared)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".doctor", dir=cache) as folder:
            Path(folder, "file").write_text("written")
    except OSError as error:
        return warned(f"{cache} cannot be written ({error.strerror})", f"{OTHER_CACHE} and can write")
    free = shutil.disk_usage(cache).free
    text = f"{cache} has {free / (1 << 30):.1f} GiB free"
    if free < MIN_FREE_BYTES:
        return warned(text, f"free some space, or {OTHER_CACHE}")
    return passed(f"{text}, and the login node {'shares' if shared else 'does not share'} it")


def check_connection(local_rank: int) -> Finding:
    """Ask the configured endpoint for the headers of one public file, from one rank of each node."""
    if constants.HF_HUB_OFFLINE:
        return not_applicable("the job is offline, so the nodes never contact the hub")
    if local_rank:
        return not_applicable("only the node's first rank contacts the hub")
    remedy = "set cluster.offline=true and use `fetch` before each run, or set cluster.env.HTTPS_PROXY"
    url = f"{constants.ENDPOINT}/{PUBLIC_MODEL}/resolve/main/config.json"
    try:
        status = get_session().head(url, timeout=TIMEOUT_SECONDS, follow_redirects=False).status_code
    except Exception as error:  # the exception classes depend on the HTTP client that the hub's library uses
        return warned(f"{constants.ENDPOINT} cannot be reached ({type(error).__name__}: {error})", remedy)
    if status >= 400 and status not in HUB_ERRORS:
        return warned(f"{constants.ENDPOINT} answers with HTTP status {status}", remedy)
    return passed(f"every node reaches {constants.ENDPOINT}")
