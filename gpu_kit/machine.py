"""The device and the process group of a stage. All of the kit's calls of `torch.cuda` are here."""

import gc
import importlib.metadata
import os
import platform
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpu_kit import shims
from gpu_kit.runner import Options
from trainer.core import allocator, files

allocator.unify()  # before torch is imported, as in the trainer

import torch  # noqa: E402

from trainer import devices  # noqa: E402
from trainer.core.attempt import Attempt  # noqa: E402
from trainer.runtime import distributed  # noqa: E402

GIB = 2**30
PACKAGES = ("torch", "triton", "transformers", "megatron-core", "fla-core")
# The kit is always a job of one rank, even inside an allocation or under torchrun.
ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


class Machine:
    """The device that a stage runs on, as a job of one rank.

    It computes in bfloat16 on the CPU too, so that a run there tests the tolerances that a GPU must meet.
    """

    def __init__(self, options: Options) -> None:
        for name in [name for name in os.environ if name.startswith(("RL_", "TORCHELASTIC_"))]:
            del os.environ[name]
        os.environ.update(ONE_RANK)
        self.small, self._scratch, self._shims = options.small, options.scratch, shims.install()
        self.device = devices.select(options.device, "bfloat16", 0, len(os.sched_getaffinity(0)), generates=False)
        self.has_gpu = options.device == "cuda"
        self.device.on_host = False  # so that on the CPU too an offload copies and frees memory
        self._store = distributed.connect(Attempt.from_environment(), self.device.backend)
        self._retired = False

    def describe(self) -> dict[str, Any]:
        """Return the device and the software versions, for the stage's first line of results."""
        return {
            "device": self.device.description,
            "memory_gib": torch.cuda.mem_get_info()[1] / GIB if self.has_gpu else None,
            "small": self.small,
            "python": platform.python_version(),
            "versions": {name: importlib.metadata.version(name) for name in PACKAGES},
            "shims": self._shims,
            "commit": files.read_json(Path(__file__).parents[1] / "kit.json").get("commit"),
            "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        }

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def retire(self) -> None:
        """Ask for a new process after this case, so that the next one finds all memory free, pinned memory included."""
        self._retired = True

    def tidy_up(self) -> bool:
        """Free what a case has left, and return whether this process can run another."""
        try:
            gc.collect()
            self.device.release()
        except RuntimeError:  # after an illegal access, every call of CUDA fails
            return False
        return not self._retired

    def poison_free_memory(self, gib: float = 1) -> None:
        """Leave NaN in the allocator's free blocks, so that a kernel which skips a part of its output is noticed."""
        self.device.release()
        # torch keeps tensors of up to 1 MiB in a pool of their own, and the smallest blocks fill that pool's gaps.
        sizes = [1 << 20] * 64 + [1 << 15] * 256 + [int(gib * GIB)] * self.has_gpu
        blocks = [torch.full((size,), 255, dtype=torch.uint8, device=self.device.torch_device) for size in sizes]
        self.device.synchronize()
        blocks.clear()

    def milliseconds(self, work: Callable[[], Any]) -> float:
        """Return how long the host and the device take to finish some work."""
        self.device.synchronize()
        started = time.perf_counter()
        work()
        self.device.synchronize()
        return 1000 * (time.perf_counter() - started)

    def memory(self) -> dict[str, float]:
        """Return the GPU's memory use in GiB, and reset the peaks. On the CPU, torch has no such statistics."""
        if not self.has_gpu:
            return {}
        gc.collect()
        metrics = {
            "tensors": torch.cuda.memory_allocated(),
            "peak_tensors": torch.cuda.max_memory_allocated(),
            "peak_reserved": torch.cuda.max_memory_reserved(),
            "outside_torch": self.device.used_bytes() - torch.cuda.memory_reserved(),
        }
        torch.cuda.reset_peak_memory_stats()
        return {name: size / GIB for name, size in metrics.items()}
