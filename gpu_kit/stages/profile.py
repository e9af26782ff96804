"""Stage 4: the time and the memory of a micro-batch, on a few layers of published models with their full head."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gpu_kit import breakdown, policies
from gpu_kit.machine import GIB, Machine
from gpu_kit.policies import Built, Workload
from launcher.checks.plan import memory
from launcher.checks.plan.sizes import Sizes

DENSE, MOE = Workload(policies.QWEN3_8B, 8), Workload(policies.QWEN3_30B, 4)
WORKLOADS = {
    "qwen3-8b": DENSE,
    "qwen3-30b-a3b": MOE,
    # With train.ep=8, a GPU has 16 experts, and each of them gets eight times as many rows as above.
    "qwen3-30b-a3b-16-experts": replace(MOE, model=MOE.model | {"num_experts": 16}),
    "qwen3-8b-long-prompt": replace(DENSE, prompt=1024, responses=20, response_tokens=146),
}
PLAN_TOLERANCE = 0.1
PROFILED_MICRO_BATCHES = 2


def planned(built: Built) -> dict[str, float]:
    """Return what `plan` expects for the state, and for a pass beside it, in GiB."""
    config: Any = built.config
    sizes, layout = Sizes(built.base.architecture, config.lora, False, False), built.policy.layout
    state = sum(memory.state(config, sizes, layout, 0, 2).values())
    return {"state": state / GIB, "work": memory.work(config, sizes, layout, 0, len(built.batch.tokens), 2) / GIB}


def time_and_memory(machine: Machine, workload: Workload, backend: str = "megatron") -> dict[str, Any]:
    """Measure a micro-batch and an optimizer step, and compare the peak memory with the estimate of `plan`."""
    with workload.built(machine, train={"backend": backend}) as built:
        policy, plan, at_rest = built.policy, planned(built), machine.memory()
        ms = built.micro_batch_ms(machine)
        policy.spent()
        built.train()
        flops = policy.spent()
        norm = policy.step(1e-6)
        built.train()
        step_ms, at_peak = machine.milliseconds(lambda: policy.step(1e-6)), machine.memory()
    metrics: dict[str, Any] = {
        "layers": built.base.architecture.num_layers,
        "tokens": len(built.batch.tokens),
        "fused": sorted(policy.ops.fused),
        "micro_batch_ms": ms,
        "optimizer_ms": step_ms,
        "tflops_per_second": flops / ms / 1e9,
        "mfu": 1000 * flops / ms / machine.device.flops_per_second,
        "plan_gib": plan,
    }
    failures = {"the gradient is not finite": not 0 < norm < math.inf}
    if at_peak:
        metrics["measured_gib"] = {"state": at_rest["tensors"], "work": at_peak["peak_tensors"] - at_rest["tensors"]}
        metrics["memory_gib"] = at_peak
        metrics["peak_over_plan"] = ratio = at_peak["peak_tensors"] / sum(plan.values())
        # Beside a small model, the libraries' own workspaces are most of the memory.
        failures["the peak memory is not what plan says"] = not machine.small and abs(ratio - 1) > PLAN_TOLERANCE
    return metrics | policies.problems(failures)


def parts(machine: Machine, workload: Workload) -> dict[str, Any]:
    """Measure the time of each part of the model, and check that the profile found all parts."""
    with workload.built(machine) as built:
        built.train()
        metrics = breakdown.measure(
            machine, lambda: built.train(PROFILED_MICRO_BATCHES), PROFILED_MICRO_BATCHES, built.policy.ops
        )
    expected = {*breakdown.LABELLED.values(), *breakdown.REPLACEABLE.values(), *breakdown.OPERATORS.values()}
    if not built.base.architecture.experts:
        expected.remove("permutation_and_router")
    missing = sorted(expected - metrics["parts_ms"].keys())
    return metrics | policies.problems({f"the profile has no time for {', '.join(missing)}": missing})


CASES: dict[str, Callable[[Machine], dict[str, Any]]] = {
    **{name: functools.partial(time_and_memory, workload=workload) for name, workload in WORKLOADS.items()},
    **{f"{name}-parts": functools.partial(parts, workload=workload) for name, workload in WORKLOADS.items()},
    "qwen3-8b-fsdp": functools.partial(time_and_memory, workload=DENSE, backend="fsdp"),
}
