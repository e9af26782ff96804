"""Decides whether vLLM may use FlashInfer's kernels on a GPU.

vLLM's wheel, Triton and the CuTe DSL need neither nvcc nor a network. FlashInfer compiles or downloads a kernel when
it is first called, and vLLM selects some of its kernels without asking whether that can work. So FlashInfer is hidden
from vLLM, as if it were not installed, until every rank has loaded the kernels that the run would use.
"""

import importlib.util
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainer.core.errors import UserError
from trainer.core.schema import flatten

# vLLM's switches for kernels that are compiled with nvcc. They stay off unless the user turns them on.
SWITCHES = ("VLLM_USE_FLASHINFER_SAMPLER", "VLLM_USE_DEEP_GEMM")
ALL_REDUCE_SWITCH = "VLLM_ALLREDUCE_USE_FLASHINFER"
# Both are needed: the first has the kernels that would be compiled, and the second those that would be downloaded.
PREBUILT_PACKAGES = ("flashinfer_jit_cache", "flashinfer_cubin")
INSTALL_PREBUILT = "run `vllm download-kernels` in the nodes' Python environment"
LOADER = Path(__file__).with_name("load_flashinfer.py")


class Kernels:
    """The choice of vLLM's kernels. Creating it hides FlashInfer, so create it before vLLM is imported."""

    def __init__(self) -> None:
        self.flashinfer = False
        self._given = {name: value for name, value in os.environ.items() if "USE_FLASHINFER" in name}
        for name in (*SWITCHES, ALL_REDUCE_SWITCH):
            os.environ.setdefault(name, "0")
        sys.modules["flashinfer"] = None  # type: ignore[assignment]  # importing it now raises ImportError

    def choose(
        self, options: Mapping[str, Any], tp: int, major: int, latent: bool, first_problem: Callable[[str], str]
    ) -> str:
        """Enable FlashInfer if it is prebuilt or requested, and its kernels load. Return a notice if they do not.

        `options` is `rollout.vllm`, `major` is the GPU's major compute capability, and `latent` says whether the model
        has latent attention (MLA). `first_problem` is collective: it returns the first text that is not empty on any
        rank.
        """
        requested = first_request(options, self._given)
        prebuilt = not first_problem("" if has_prebuilt_kernels() else "missing")
        if not (requested or prebuilt):
            return ""
        names = ["page"] + ["all_reduce"] * (tp > 1) + ["latent"] * latent
        # Without prebuilt cubins, vLLM uses compiled kernels for ordinary attention, but has none for latent attention.
        names += ["blackwell_attention"] * (major == 10 and (prebuilt or latent))
        problem = first_problem(load(names, may_build=bool(requested)))
        if problem and requested:
            raise UserError(
                f"{requested}: needs FlashInfer, which cannot load its kernels ({problem}); remove the setting, or "
                f"{INSTALL_PREBUILT}, or provide nvcc and g++"
            )
        if problem:
            return f"FlashInfer's prebuilt kernels cannot be loaded ({problem}), so vLLM uses its own kernels"
        self.flashinfer = True
        del sys.modules["flashinfer"]
        os.environ[ALL_REDUCE_SWITCH] = self._given.get(ALL_REDUCE_SWITCH, "1")
        return ""


def has_prebuilt_kernels() -> bool:
    """Return whether the packages with FlashInfer's prebuilt kernels are installed."""
    return all(importlib.util.find_spec(name) for name in PREBUILT_PACKAGES)


def load(names: list[str], may_build: bool) -> str:
    """Load groups of FlashInfer's kernels in a separate process. Return what went wrong, or an empty string."""
    limits = {} if may_build else {"FLASHINFER_DISABLE_JIT": "1", "FLASHINFER_NO_DOWNLOAD": "1"}
    command = [sys.executable, "-P", str(LOADER), *names]
    done = subprocess.run(command, env=os.environ | limits, stdout=subprocess.PIPE, text=True, errors="replace")
    if not done.returncode:
        return ""
    return done.stdout.strip().rpartition("\n")[2] or f"the check ended with exit code {done.returncode}"


def first_request(options: Mapping[str, Any], environment: Mapping[str, str]) -> str | None:
    """Return the first of the user's settings that needs FlashInfer, or None."""
    return next(_requests(options, environment), None)


def _requests(options: Mapping[str, Any], environment: Mapping[str, str]) -> Iterator[str]:
    """Yield the user's settings that need FlashInfer."""
    for key, value in flatten(dict(options)).items():
        switched_on = value is True and key.endswith(("fuse_allreduce_rms", "use_trtllm_attention"))
        if switched_on or (
            isinstance(value, str) and key.endswith("backend") and re.search("(?i)flashinfer|trtllm", value)
        ):
            yield f"rollout.vllm.{key}={value}"
    yield from (f"{name}={value}" for name, value in environment.items() if "USE_FLASHINFER" in name and value == "1")
