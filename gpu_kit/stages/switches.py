"""Stage 5: each setting that should change only speed or memory, off and on. The gradients must stay the same."""

import functools
from typing import Any

from torch import Tensor

from gpu_kit import policies
from gpu_kit.machine import Machine
from gpu_kit.policies import Workload
from trainer.models.slices import TensorSlice

# The MoE has one layer, so that a difference in rounding cannot send tokens to other experts in a later one.
DENSE, MOE = Workload(policies.QWEN3_8B, 4), Workload(policies.QWEN3_30B, 1)
TOLERANCE = 0.03  # of each gradient's norm

# By name: the workload, and the `train` settings with the switch off and on. A new fused kernel gets a row here.
SWITCHES: dict[str, tuple[Workload, dict[str, Any], dict[str, Any]]] = {
    "bias_activation_fusion": (
        DENSE,
        {"megatron": {"bias_activation_fusion": False}},
        {"megatron": {"bias_activation_fusion": True}},
    ),
    "overlap_grad_reduce": (
        DENSE,
        {"megatron": {"overlap_grad_reduce": False}},
        {"megatron": {"overlap_grad_reduce": True}},
    ),
    "recompute": (DENSE, {"recompute": False}, {"recompute": True}),
    "allgather": (MOE, {"dispatcher": "alltoall"}, {"dispatcher": "allgather"}),
}


def measure(
    machine: Machine, workload: Workload, train: dict[str, Any]
) -> tuple[dict[str, Any], dict[TensorSlice, Tensor]]:
    """Return the metrics and the gradients under some settings."""
    with workload.built(machine, train=train) as built:
        at_rest = machine.memory()
        metrics = {"micro_batch_ms": built.micro_batch_ms(machine), "loss": built.train()}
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


CASES = {
    name: functools.partial(run, workload=workload, off=off, on=on) for name, (workload, off, on) in SWITCHES.items()
}
