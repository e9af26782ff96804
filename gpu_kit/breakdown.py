"""Divides the time of a forward and a backward pass among the parts of the model, with torch's profiler.

The forward pass is labelled by wrapping the trainer's functions. An operator of the backward pass takes the label of
the forward operator that has the same sequence number.
"""

import contextlib
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

from torch import profiler
from torch.autograd import DeviceType

from gpu_kit.machine import Machine
from trainer.backends.ops.interface import PLAIN, Ops

PREFIX = "part:"
# The innermost label counts.
LABELLED = {
    "trainer.backends.megatron.layers:GatedMlp.forward": "swiglu",
    "trainer.backends.megatron.experts:GroupedExperts.forward": "swiglu",
    "trainer.backends.ops.flash:attend": "kv_copies",
    "trainer.backends.ops.rope:Rotation.__call__": "rope_and_norms",
    "megatron.core.transformer.moe.moe_layer:MoELayer.forward": "permutation_and_router",
}
# The same for the fields of `Ops`, whether they hold a reference or a fused kernel.
REPLACEABLE = {"token_stats": "head", "rotated_heads": "rope_and_norms", "norm_and_residual": "rope_and_norms"}
# These operators have their own label, whichever labelled function calls them.
OPERATORS = {
    **dict.fromkeys(("aten::mm", "aten::addmm", "aten::bmm", "aten::_grouped_mm"), "gemms"),
    **dict.fromkeys(("aten::_flash_attention_forward", "aten::_flash_attention_backward"), "attention_kernel"),
    "autograd::engine::evaluate_function: torch::autograd::AccumulateGrad": "gradient_accumulation",
}
BACKWARD = "autograd::engine::evaluate_function"
WAITS = ("cudaStreamSynchronize", "cudaDeviceSynchronize", "cudaEventSynchronize", "cudaMemcpyAsync")
LISTED_KERNELS = 15


def measure(machine: Machine, work: Callable[[], Any], micro_batches: int, ops: Ops = PLAIN) -> dict[str, Any]:
    """Profile some work, and return its metrics per micro-batch. On the CPU, operators are listed as kernels."""
    kinds = [profiler.ProfilerActivity.CPU] + [profiler.ProfilerActivity.CUDA] * machine.has_gpu
    with _labelled(ops), profiler.profile(activities=kinds) as profile:
        machine.milliseconds(work)
    return summarise(profile.events(), machine.has_gpu, micro_batches)


def summarise(events: Sequence[Any], has_gpu: bool, micro_batches: int) -> dict[str, Any]:
    """Return the time per micro-batch of each part of the model and of the longest kernels, from profiler events."""
    host = sorted((event for event in events if event.device_type == DeviceType.CPU), key=lambda e: e.time_range.start)
    # Operators that need no gradient show the next node's number too, so the last one that shows it has made the node.
    makers = {
        (event.thread, event.sequence_nr): event for event in host if event.sequence_nr >= 0 and not event.fwd_thread
    }
    parts, kernels, scale = defaultdict[str, float](float), defaultdict[str, float](float), 1e-3 / micro_batches
    for event in host:
        own = [(k.name, k.duration) for k in event.kernels] if has_gpu else [(event.name, event.self_cpu_time_total)]
        for name, microseconds in own:
            if not name.startswith(PREFIX):
                parts[_part(event, makers)] += scale * microseconds
                kernels[name[:120]] += scale * microseconds
    metrics: dict[str, Any] = {"parts_ms": dict(sorted(parts.items(), key=lambda item: -item[1]))}
    if has_gpu:
        on_gpu = [event for event in events if event.device_type == DeviceType.CUDA and not event.is_user_annotation]
        metrics["gpu_busy_ms"] = scale * sum(event.time_range.elapsed_us() for event in on_gpu)
        metrics["kernels"] = len(on_gpu) / micro_batches
        metrics["host_waits"] = sum(event.name in WAITS[:3] for event in host) / micro_batches
    return metrics | {
        "host_ms": scale * sum(event.self_cpu_time_total for event in host if event.name not in WAITS),
        "longest_kernels_ms": dict(sorted(kernels.items(), key=lambda item: -item[1])[:LISTED_KERNELS]),
    }


def _part(event: Any, makers: dict[tuple[int, int], Any]) -> str:
    """Return the label of the part of the model that an event belongs to."""
    while event is not None:
        if event.name in OPERATORS:
            return OPERATORS[event.name]
        if event.name.startswith(PREFIX):
            return event.name.removeprefix(PREFIX)
        if event.name.startswith(BACKWARD) and (maker := makers.get((event.fwd_thread, event.sequence_nr))):
            event = maker.cpu_parent  # around a matrix product, only the product itself is a GEMM
        else:
            event = event.cpu_parent
    return "rest"


@contextlib.contextmanager
def _labelled(ops: Ops) -> Iterator[None]:
    def wrapped(function: Callable[..., Any], label: str) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            with profiler.record_function(PREFIX + label):
                return function(*arguments, **options)

        return call

    fields: dict[str, Any] = {name: wrapped(getattr(ops, name), label) for name, label in REPLACEABLE.items()}
    forward, backward = (
        wrapped(each, "attention_kernel") for each in (ops.flash_kernel.forward, ops.flash_kernel.backward)
    )
    fields["flash_kernel"] = replace(ops.flash_kernel, forward=forward, backward=backward)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(vars(ops), fields))
        for path, label in LABELLED.items():
            stack.enter_context(mock.patch(path.replace(":", "."), wrapped(pkgutil.resolve_name(path), label)))
        yield
