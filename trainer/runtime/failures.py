"""Classifies the exception that ends a rank. The cause decides whether another attempt could help."""

import errno
import re
import sys
import time
import traceback

from trainer.core import secrets
from trainer.core.attempt import EXIT_STOPPED
from trainer.core.errors import FatalError, UserError
from trainer.runtime.monitor import Monitor

OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|No available memory for the cache|larger than the available KV cache"
    r"|less than desired GPU memory|less than requested memory",
    re.IGNORECASE,
)
LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exited|Failed to recv|gloo.*error", re.I)
ENGINE_REMEDY = "change rollout.gpu_memory_utilization, lower rollout.max_new_tokens, or raise rollout.tp"
TRAINER_REMEDY = (
    "lower train.micro_batch_tokens, set train.recompute=true or train.optimizer_on_host=true, or spread the model "
    "over more gpus with train.tp, train.pp, train.cp or train.ep"
)
LOST_PEER_SECONDS = 5


def lost_peer(error: BaseException) -> bool:
    """Return whether an error says only that another rank has gone."""
    return isinstance(error, RuntimeError) and bool(LOST_PEER.search(str(error)))


def report(error: BaseException, monitor: Monitor) -> int:
    """Log and record why this rank ends, and return its exit code."""
    text = f"{type(error).__name__}: {error}".strip()[:2000]
    cause = "crash"
    if isinstance(error, FatalError):
        cause, text = error.cause, str(error)
    else:
        print(secrets.mask("".join(traceback.format_exception(error))), end="", file=sys.stderr)
        if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(text):
            engine = monitor.current in ("start-up", "handover", "generate", "evaluate")
            cause = "out_of_memory"
            text = f"out of memory in {monitor.current}; {ENGINE_REMEDY if engine else TRAINER_REMEDY} ({text[:300]})"
        elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            cause, text = "storage", f"the disk is full ({error}); free some space, then resume"
        elif isinstance(error, ModuleNotFoundError) and monitor.current == "start-up":
            cause = "user_error"
            text = f"cluster.python={sys.executable}: has no `{error.name}`; install slurm-rl's `train` extra there"
        elif lost_peer(error) and monitor.attempt.ranks > 1:
            # This error only follows from another rank's death. Wait, so that the real cause is recorded first.
            time.sleep(LOST_PEER_SECONDS)
            if monitor.stop_requested:  # the other rank had nothing to save, and exited at once
                return EXIT_STOPPED
    print(f"error: {secrets.mask(text)}", file=sys.stderr, flush=True)
    monitor.attempt.fail(cause, text, phase=monitor.current)
    return 2 if isinstance(error, UserError) else 1
