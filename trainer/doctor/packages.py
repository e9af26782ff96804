"""Checks the nodes' package versions. They are repeated here because an image may lack slurm-rl's own metadata."""

import importlib.metadata
import re
import sys

from trainer.records.findings import Finding, failed, passed

PINNED = {"vllm": "0.35.0", "megatron-core": "0.21.0", "torch": "2.14.0"}
OPTIONAL = {"fla-core": "0.6.2"}  # without it, recurrent layers train on the plain path
MINIMUM = {
    "huggingface-hub": "2.8",
    "math-verify": "0.9",
    "psutil": "6",
    "pyarrow": "21",
    "pydantic": "2.9",
    "pyyaml": "6.0",
    "safetensors": "0.8",
    "tensorboardX": "2.6",
    "transformers": "5.25",
}
REMEDY = "install slurm-rl's `train` extra there, or change cluster.python or cluster.container.image"


def _installed(name: str) -> str | None:
    try:
        return importlib.metadata.version(name).partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        return None


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)]


def check() -> Finding:
    """Check that the packages are installed in the right versions, and that torch imports."""
    found = {name: _installed(name) for name in PINNED | MINIMUM}
    missing = [name for name, version in found.items() if version is None]
    problems = [f"lacks {', '.join(missing)}"] if missing else []
    for name, version in found.items():
        if version and name in PINNED and version != PINNED[name]:
            problems.append(f"has {name} {version} instead of {PINNED[name]}")
        elif version and name in MINIMUM and _numbers(version) < _numbers(MINIMUM[name]):
            problems.append(f"has {name} {version} instead of {MINIMUM[name]} or later")
    if problems:
        return failed(f"{sys.executable} {' and '.join(problems)}", REMEDY)
    try:
        import torch  # noqa: F401 - a wheel for another processor or a newer glibc fails only on import
    except Exception as error:
        return failed(f"{sys.executable} cannot import torch ({error})", REMEDY)
    versions = ", ".join(f"{name} {version}" for name, version in PINNED.items())
    if lacking := [f"{name} {version}" for name, version in OPTIONAL.items() if _installed(name) != version]:
        return passed(f"{versions}; without {', '.join(lacking)}, recurrent layers train slowly")
    return passed(versions)
