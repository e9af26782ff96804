"""Stage 3: offloading the trainer and restoring it, and the weight sync into a stand-in for vLLM."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from gpu_kit import policies
from gpu_kit.machine import GIB, Machine
from gpu_kit.policies import Built, Workload
from trainer.models.parallel import RolloutLayout
from trainer.weights.transfer import Transfer, complete

DENSE, MOE = Workload(policies.QWEN3_8B, 2), Workload(policies.QWEN3_30B, 2)
RETURNED = 0.9  # of the offloaded bytes, at least this share must be free according to the driver
KEPT = 0.9  # of a LoRA update, at least this share must reach the merged weights


def checksums(built: Built) -> list[int]:
    """Return the sum of the bits of each weight, master weight and moment."""
    tensors = [*built.policy.tensors(), *(view for _, _, view in built.policy.state())]
    return [int(tensor.reshape(-1).view(torch.int16).sum(dtype=torch.int32)) for tensor in tensors]


def round_trip(machine: Machine, built: Built) -> dict[str, float]:
    """Offload and restore the policy in the order in which a step does. Gradients are dropped, and not copied."""
    policy, device = built.policy, machine.device
    parts = [policy.gradients, policy.optimizer_state, policy.weights]
    held = sum(part.resident_bytes for part in parts)
    copied = held - policy.gradients.resident_bytes
    device.release()
    used = device.used_bytes()
    out_ms = sum(machine.milliseconds(part.offload) for part in parts)
    returned, left = used - device.used_bytes(), sum(part.resident_bytes for part in parts)
    machine.poison_free_memory(held / GIB)  # or the old content might still be where the tensors are restored
    device.release()
    in_ms = sum(machine.milliseconds(part.restore) for part in reversed(parts))
    return {
        "held_gib": held / GIB,
        "left_gib": left / GIB,
        "returned_gib": returned / GIB,
        "offload_ms": out_ms,
        "offload_gb_per_second": copied / out_ms / 1e6,
        "restore_gb_per_second": copied / in_ms / 1e6,
    }


def offload(machine: Machine, backend: str) -> dict[str, Any]:
    """Check that offloading frees the device's memory, and that restoring changes no weight and no moment."""
    with DENSE.built(machine, train={"backend": backend}) as built:
        built.train()
        built.policy.step(1e-4)  # so that the moments are not zero
        sums, logprobs = checksums(built), built.policy.logprobs([built.batch])[0]
        first, second = round_trip(machine, built), round_trip(machine, built)  # the first also pins the host's memory
        identical = checksums(built) == sums
        same_output = torch.equal(built.policy.logprobs([built.batch])[0], logprobs)
        built.train()
        norm = built.policy.step(1e-4)
    unreturned = machine.has_gpu and second["returned_gib"] < RETURNED * second["held_gib"]
    return (second | {"first_offload_ms": first["offload_ms"], "identical": identical}) | policies.problems(
        {
            "some tensors stayed on the device": second["left_gib"],
            "the memory was not returned to the driver": unreturned,
            "the weights or the optimizer's state changed": not identical,
            "the log-probs changed": not same_output,
            "the next update has no finite gradient": not 0 < norm < math.inf,
        }
    )


def streamed(machine: Machine, built: Built) -> tuple[dict[str, Tensor], dict[str, float]]:
    """Copy the stream of weights into tensors that already exist, as vLLM's loaders do. Return them, and the speed."""
    policy, device, model = built.policy, machine.device, built.base.architecture
    replica = RolloutLayout(1, 1, 1, policy.layout.experts)
    transfer = Transfer(model.weights, policy.source, replica, device, built.config.rollout.bucket_mib)
    engine = {
        w.name: torch.full(w.shape, torch.nan, dtype=device.dtype, device=device.torch_device) for w in model.weights
    }

    def load() -> None:
        for name, tensor in complete(transfer.stream(policy.read, lambda: None), transfer.route.wanted):
            engine[name].copy_(tensor)

    first_ms, ms = machine.milliseconds(load), machine.milliseconds(load)
    size = sum(tensor.nbytes for tensor in engine.values())
    return engine, {"tensors": len(engine), "gib": size / GIB, "first_ms": first_ms, "gb_per_second": size / ms / 1e6}


def weight_sync(machine: Machine, workload: Workload) -> dict[str, Any]:
    """Check that every tensor arrives unchanged."""
    with workload.built(machine) as built:
        engine, metrics = streamed(machine, built)
    base = built.base
    wrong = [w.name for w in base.architecture.weights if not torch.equal(engine[w.name], base.stored.read(w.region))]
    return metrics | policies.problems({f"{len(wrong)} tensors arrived changed, such as {wrong[:3]}": wrong})


def merged_weight_sync(machine: Machine) -> dict[str, Any]:
    """After one small update, measure the projection of the merged weights' change on the adapters' product."""
    with DENSE.built(machine, lora={"rank": 32}) as built:
        built.train()
        built.policy.step(1e-4)
        engine, metrics = streamed(machine, built)
        kept = total = 0.0
        for adapter in built.policy.adapters:
            weight = adapter.base.parts[adapter.part]
            update = built.policy.read(adapter.up.region).float() @ built.policy.read(adapter.down.region).float()
            change = engine[weight.name].float() - built.base.stored.read(weight.region).float()
            kept, total = kept + (change * update).sum().item(), total + update.square().sum().item()
    lost = not abs(kept / total - 1) < 1 - KEPT
    return metrics | {"kept_share": kept / total} | policies.problems({"the merge does not keep the update": lost})


CASES = {
    "megatron": functools.partial(offload, backend="megatron"),
    "fsdp": functools.partial(offload, backend="fsdp"),
    "weight-sync-dense": functools.partial(weight_sync, workload=DENSE),
    "weight-sync-moe": functools.partial(weight_sync, workload=MOE),
    "weight-sync-merged-lora": functools.partial(merged_weight_sync),
}
