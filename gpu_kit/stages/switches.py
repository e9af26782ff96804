"""Stage 5: each setting that should change only speed or memory, off and on. The gradients must stay the same."""

import functools
import importlib.util
from dataclasses import replace
from typing import Any

from torch import Tensor

from gpu_kit import policies
from gpu_kit.machine import Machine
from gpu_kit.policies import Workload
from trainer.backends import kernels
from trainer.models.slices import TensorSlice

# The MoE has one layer, so that a difference in rounding cannot send tokens to other experts in a later one.
DENSE, MOE = Workload(policies.QWEN3_8B, 4), Workload(policies.QWEN3_30B, 1)
RECURRENT = Workload(policies.QWEN3_5_9B, 4)
UNPACKED = replace(RECURRENT, responses=1, response_tokens=3840)  # FSDP2 gives a recurrent model one sample at a time
# The kernels that `DENSE` does not exercise.
WORKLOADS = {"permutation": MOE, "convolution": RECURRENT, "delta_rule": RECURRENT}
TOLERANCE = 0.03  # of each gradient's norm

# By name: the workload, and the `train` settings with the switch off and on.
SWITCHES: dict[str, tuple[Workload, dict[str, Any], dict[str, Any]]] = {
    "bias_activation_fusion": (
        DENSE,
        {"megatron": {"bias_activation_fusion": False}, "disable_kernels": ["swiglu"]},
        {"megatron": {"bias_activation_fusion": True}},
    ),
    "overlap_grad_reduce": (
        DENSE,
        {"megatron": {"overlap_grad_reduce": False}},
        {"megatron": {"overlap_grad_reduce": True}},
    ),
    "recompute": (DENSE, {"recompute": False}, {"recompute": True}),
    "allgather": (MOE, {"dispatcher": "alltoall"}, {"dispatcher": "allgather"}),
    "kernels": (DENSE, {"disable_kernels": ["all"]}, {"disable_kernels": []}),
    "kernels-fsdp": (DENSE, {"backend": "fsdp", "disable_kernels": ["all"]}, {"backend": "fsdp"}),
    "kernels-qwen3_5": (RECURRENT, {"disable_kernels": ["all"]}, {"disable_kernels": []}),
    "kernels-qwen3_5-fsdp": (UNPACKED, {"backend": "fsdp", "disable_kernels": ["all"]}, {"backend": "fsdp"}),
    "keep_gathered": (DENSE, {"backend": "fsdp"}, {"backend": "fsdp", "keep_gathered": True}),
}


def measure(
    machine: Machine, workload: Workload, train: dict[str, Any]
) -> tuple[dict[str, Any], dict[TensorSlice, Tensor]]:
    """Return the metrics and the gradients under some settings."""
    with workload.built(machine, train=train) as built:
        at_rest = machine.memory()
        metrics: dict[str, Any] = {"micro_batch_ms": built.micro_batch_ms(machine), "loss": built.train()}
        metrics["fused"] = sorted(built.policy.ops.fused)
        if at_rest:
            metrics["work_gib"] = machine.memory()["peak_tensors"] - at_rest["tensors"]
        # The key leaves out a slice's position in its parameter, because the buckets may change that.
        found = policies.gradients(built.policy)
        return metrics, {
            TensorSlice(region.name, region.offset, region.shape): view.bfloat16() for region, view in found
        }


def run(machine: Machine, workload: Workload, off: dict[str, Any], on: dict[str, Any]) -> dict[str, Any]:
    """Measure a switch off and on, and check that the gradients agree."""
    (before, expected), (after, found) = measure(machine, workload, off), measure(machine, workload, on)
    errors = {region.name: policies.relative_error(found[region], expected[region]) for region in expected}
    worst = max(errors, key=errors.__getitem__)
    return {
        "train": on,
        "off": before,
        "on": after,
        "speed_up": before["micro_batch_ms"] / after["micro_batch_ms"],
        "gradient_error": errors[worst],
        "worst_tensor": worst,
    } | policies.problems({"a gradient differs": not errors[worst] < TOLERANCE})


def run_kernel(machine: Machine, name: str, workload: Workload) -> dict[str, Any]:
    """Measure one fused kernel off and on, with the others on. It fails too if its start-up check has dropped it."""
    device = machine.device
    if not device.fuses or (name == "attention" and not (device.load_flash and importlib.util.find_spec("vllm"))):
        return {"not_run": "this machine does not have the kernel", "problems": []}
    result = run(machine, workload, {"disable_kernels": [name]}, {"disable_kernels": []})
    if name not in result["on"]["fused"]:
        result["problems"].append("the kernel failed its start-up check; the log says how")
    return result


CASES = {
    **{
        name: functools.partial(run, workload=workload, off=off, on=on)
        for name, (workload, off, on) in SWITCHES.items()
    },
    **{
        f"kernel-{name}": functools.partial(run_kernel, name=name, workload=WORKLOADS.get(name, DENSE))
        for name in kernels.KERNELS
    },
    "kernel-swiglu-experts": functools.partial(run_kernel, name="swiglu", workload=MOE),
}
