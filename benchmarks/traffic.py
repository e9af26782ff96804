"""The bytes that a micro-batch moves in GPU memory, with and without the fused kernels: `python -m benchmarks.traffic`.

It needs no GPU. The trainer's CUDA path runs on fake tensors, and each operator and Triton launch is charged for the
elements that it reads and writes, once each. That is the least that a kernel could move, so this is a count and not a
measurement of time. A micro-batch's share is the difference between an update of two micro-batches and one of one.
"""

import argparse
import functools
import importlib
import math
import os
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves

from launcher.checks import shapes
from tests.support import fake_cuda, fake_step
from trainer import algorithms
from trainer.learner.objective import micro_batch_loss

QWEN3_30B = shapes.shipped()["Qwen/Qwen3-30B-A3B"]
QWEN3_8B = shapes.shipped()["Qwen/Qwen3-4B-Base"] | {"hidden_size": 4096, "intermediate_size": 12288}
QWEN3_8B["tie_word_embeddings"] = False
# By name: the model, the number of GPUs, and the `train` settings.
CASES: dict[str, tuple[dict[str, Any], int, dict[str, Any]]] = {
    "qwen3-8b": (QWEN3_8B, 8, {}),
    "qwen3-30b-a3b": (QWEN3_30B, 16, {"ep": 8}),
    "qwen3-30b-a3b-allgather": (QWEN3_30B, 16, {"ep": 8, "dispatcher": "allgather"}),
}
PROMPT, RESPONSES, RESPONSE_TOKENS, BUDGET = 256, 3, 1280, 4096
GEMMS = {"mm", "addmm", "bmm", "_grouped_mm"}
ATTENTION = {"_varlen_attn", "_varlen_attn_backward"}
ONLY_WRITE_FIRST = {"copy_", "fill_", "zero_", "_foreach_zero_"}
GATHERS = {"index_select", "gather", "index", "embedding"}
SCATTERS = {"scatter_", "scatter_add_", "index_fill_"}
LISTED = 12


def _size(tensor: Tensor) -> int:
    """Return the bytes that a tensor addresses. An expanded axis counts once."""
    return tensor.itemsize * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)


def _total(values: Any) -> int:
    return sum(map(_size, {id(each): each for each in tree_leaves(values) if isinstance(each, Tensor)}.values()))


def moved(operator: Any, args: Any, kwargs: dict[str, Any], outputs: list[Tensor]) -> tuple[str, int]:
    """Return the name of an operator or a Triton kernel, and the bytes that this call of it moves."""
    if not isinstance(operator, torch._ops.OpOverload):  # no kernel both reads and writes one of its arguments
        return f"{operator.module.rpartition('.')[2]}.{operator.__name__}", _total((args, kwargs))
    name, written = operator.overloadpacket.__name__, _total(outputs)
    if "empty" in name or name == "_unsafe_view":
        return name, 0
    if name in ONLY_WRITE_FIRST:
        return name, _total(args)
    if name.startswith("new_") or name.endswith("_like"):
        return name, written
    if name in GATHERS:
        return name, min(_size(args[0]), written) + _total(args[1:]) + written
    if name in SCATTERS:
        return name, _total(args[1:]) + 2 * args[2].numel() * args[0].itemsize
    return name, _total((args, {key: value for key, value in kwargs.items() if key != "out"})) + written


def micro_batch(gpu: Any, device: Any, model: dict[str, Any], gpus: int, train: dict[str, Any]) -> Counter[str]:
    """Return the bytes of one forward and backward pass on the first rank, by operator."""
    from megatron.core import parallel_state

    settings = {"algorithm.samples_per_prompt": RESPONSES} | {f"train.{key}": value for key, value in train.items()}
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=gpus)
    counts: Counter[str] = Counter()

    def observe(sign: int, *call: Any) -> None:
        name, size = moved(*call)
        counts[name] += sign * size

    with gpu, tempfile.TemporaryDirectory() as folder:
        config, policy = fake_step.build(device, {"model": model, "gpus": gpus, "settings": settings}, Path(folder))
        batch = fake_step.micro_batch(policy.architecture, 1, PROMPT, RESPONSES, RESPONSE_TOKENS, BUDGET)
        loss = functools.partial(micro_batch_loss, loss=algorithms.from_config(config).loss)
        for sign, micro_batches in ((-1, 1), (1, 2)):
            gpu.observer = functools.partial(observe, sign)
            policy.run([batch] * micro_batches, loss, True)
        gpu.observer = lambda *_: None
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()
    return counts


def report(name: str, plain: Counter[str], fused: Counter[str]) -> None:
    rests = [Counter({k: v for k, v in side.items() if k not in GEMMS | ATTENTION}) for side in (plain, fused)]
    rows = {
        "outside GEMMs": [rest.total() for rest in rests],
        "in GEMMs": [sum(side[key] for key in GEMMS) for side in (plain, fused)],
        "in flash attention": [sum(side[key] for key in ATTENTION) for side in (plain, fused)],
        "in all": [plain.total(), fused.total()],
    }
    print(f"{name + ', GB per micro-batch':48}{'plain':>8}{'fused':>8}{'ratio':>8}")
    for label, (before, after) in rows.items():
        print(f"  {label:46}{before / 1e9:8.1f}{after / 1e9:8.1f}{after / before:8.3f}")
    for label, rest in zip(("plain", "fused"), rests, strict=True):
        print(f"  {label}:", ", ".join(f"{key} {size / 1e9:.1f}" for key, size in rest.most_common(LISTED)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=list(CASES), help="default: all")
    parser.add_argument("--layers", type=int, help="count only this many layers, beside the embedding and the head")
    options = parser.parse_args()
    gpu, device = fake_cuda.install()
    importlib.import_module("trainer.backends.megatron.policy")  # importing is slow under the fake GPU
    for name in options.case or CASES:
        model, gpus, train = CASES[name]
        model = model | {"num_hidden_layers": options.layers or model["num_hidden_layers"]}
        sides = (micro_batch(gpu, device, model, gpus, train | {"disable_kernels": off}) for off in (["all"], []))
        report(name, *sides)
    os._exit(0)  # as the fake GPU requires


if __name__ == "__main__":
    main()
