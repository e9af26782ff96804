"""Checks and merges the options of torch's GPU allocator, which two environment variables can set.

This module does not import torch. vLLM turns `expandable_segments` off while it fills the memory pool that its sleep
mode frees, and keeps the other options.
"""

import os
import re
from collections.abc import Iterator, Mapping

from trainer.core.errors import UserError

# If both are set, torch reads only the second, even if it is empty. Megatron's own checks never read the first.
NAMES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
NO_POOLS = "this allocator has no memory pools, without which vLLM cannot sleep; remove the option"


def _options(text: str) -> Iterator[tuple[str, str]]:
    for field in re.split(r",(?![^\[]*\])", "".join(text.split())):  # a value may be a list: [256:1,512:2]
        if field:
            yield field.partition(":")[0], field


def _merged(environment: Mapping[str, str | None]) -> dict[str, str]:
    return {key: field for name in NAMES for key, field in _options(environment.get(name) or "")}


def check(environment: Mapping[str, str | None]) -> None:
    """Raise UserError if the options contradict each other, or choose an allocator that vLLM cannot use."""
    seen: dict[str, tuple[str, str]] = {}
    for name in NAMES:
        for key, field in dict(_options(environment.get(name) or "")).items():
            if key == "backend" and field != "backend:native":
                raise UserError(f"{name}={field}: {NO_POOLS} from your shell or cluster.env")
            other, theirs = seen.setdefault(key, (name, field))
            if theirs != field:
                raise UserError(
                    f"{name}={field}: contradicts {other}={theirs}; remove one of them from your shell or cluster.env"
                )


def expandable(environment: Mapping[str, str | None]) -> bool:
    """Return whether the options turn on expandable segments."""
    return _merged(environment).get("expandable_segments") == "expandable_segments:True"


def check_all_reduce(environment: Mapping[str, str | None], tp: int, vllm_options: Mapping[str, object]) -> None:
    """Raise UserError if vLLM's custom all-reduce is requested together with expandable segments.

    That all-reduce shares the buffers of CUDA graphs through IPC handles, which expandable segments do not have. The
    process would die without a traceback while the graphs are captured.
    """
    if expandable(environment) and tp > 1 and vllm_options.get("disable_custom_all_reduce") is False:
        raise UserError(
            "rollout.vllm.disable_custom_all_reduce=false: vLLM's own all-reduce cannot run with "
            f"expandable_segments:True in {NAMES[0]} or {NAMES[1]}; remove one of the two"
        )


def set_default(option: str) -> str:
    """Add an option such as `key:value` to both variables unless the user has set that key. Return their new value."""
    settings = ",".join((dict(_options(option)) | _merged(os.environ)).values())
    os.environ.update(dict.fromkeys(NAMES, settings))
    return settings


def unify() -> None:
    """Set both variables to their merged options. Call this before torch is imported.

    Each option is written once, because vLLM reads only its first occurrence.
    """
    if options := _merged(os.environ):
        os.environ.update(dict.fromkeys(NAMES, ",".join(options.values())))
