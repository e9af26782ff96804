"""What a service needs to know about the node's device. None of it changes this process."""

import os
import sys


def _on_gpu(kind: str) -> bool:
    if kind != "auto":
        return kind == "cuda"
    import torch

    return torch.cuda.device_count() > 0


def spare_gpus(kind: str, ranks: int) -> list[str] | None:
    """Return the GPUs that the node's `ranks` leave, as CUDA_VISIBLE_DEVICES names them, or None on a CPU."""
    if not _on_gpu(kind):
        return None
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [entry for entry in visible.split(",") if entry][ranks:]
    import torch

    return [str(index) for index in range(ranks, torch.cuda.device_count())]


def vllm_command(kind: str) -> list[str]:
    """Return the command that runs vLLM's own program. On a CPU it needs the same patches as in a rank."""
    return ["vllm"] if _on_gpu(kind) else [sys.executable, "-P", "-m", "trainer.devices.cpu.vllm_program"]
