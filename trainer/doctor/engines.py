"""Starts the engines as a real run does, measures the memory while each has the GPU, and trains one step."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from trainer import settings
from trainer.core import files
from trainer.core.errors import Stop
from trainer.devices import probes
from trainer.devices.probes import Memory, Probe
from trainer.doctor import folder, model
from trainer.records.findings import Finding, failed, passed, report
from trainer.resources import Resources
from trainer.runtime.monitor import Monitor

if TYPE_CHECKING:
    from trainer.placement.colocated import Colocated

MOST_PROB_ERROR = {torch.float32: 1.001, torch.bfloat16: 1.05}


def examine(config_file: Path, monitor: Monitor) -> bool:
    """Run and report the checks that need the engines, and return whether all passed."""
    with contextlib.suppress(Stop):
        return _examine(config_file, monitor)
    return False


def _examine(config_file: Path, monitor: Monitor) -> bool:
    attempt = monitor.attempt
    config, kind = settings.load(config_file)
    monitor.timeout = 60 * config.watchdog.startup_minutes
    if attempt.rank == 0:
        model.write(Path(config.model.path))
    folder.meet(attempt, "written")
    probe = probes.select(kind, attempt.local_rank)
    taken = probe.taken_bytes()
    resources = Resources(config, kind, monitor)

    # As in a real run, these are imported only after the device has prepared the process.
    from trainer import build
    from trainer.loop import Trainer
    from trainer.placement.colocated import Colocated

    with build.worker(resources) as trainer:
        assert isinstance(trainer, Trainer) and isinstance(trainer.placement, Colocated)
        report(attempt, "engines", started(resources.device.description, config.rollout.tp))
        report(attempt, "kernels", probe.kernels(resources.device))
        trainer.placement.acquire_engine()
        generating = _memory(trainer.placement, probe)
        trainer.placement.to_trainer()
        training = _memory(trainer.placement, probe)
        fit = report(attempt, "sleep", probe.sleep(taken, generating, training))
        fit &= report(attempt, "offload", offload(probe, generating, training))

        trainer.run()
        # Only the rank that wrote the file is sure to see its end.
        rows = files.read_rows(config.run_dir / "metrics.jsonl") if attempt.rank == 0 else []
        row = resources.world.broadcast(rows[-1:])[0]
        fit &= report(attempt, "training", step(row, MOST_PROB_ERROR[resources.device.dtype]))
    return fit


def started(device: str, replica_ranks: int) -> Finding:
    text = f"vLLM and Megatron-Core start on {device}"
    if replica_ranks == 1:
        return passed(
            f"{text}; vLLM's tensor parallelism was not tried, which takes rollout.tp=2 and an even number of ranks"
        )
    return passed(f"{text}, and vLLM has replicas of {replica_ranks} ranks")


def _memory(placement: "Colocated", probe: Probe) -> Memory:
    policy = placement.learner.policy
    parts = (policy.weights, policy.gradients, policy.optimizer_state)
    reserved = probe.reserved_bytes()
    return Memory(placement.device.used_bytes(), reserved, sum(part.resident_bytes for part in parts))


def offload(probe: Probe, generating: Memory, training: Memory) -> Finding:
    if generating.trainer:
        problem = f"the trainer keeps {generating.trainer} of its {training.trainer} bytes while vLLM generates"
        return failed(problem, "remove any train.megatron.* setting, or report it as a fault of slurm-rl")
    return probe.offload(generating, training)


def step(row: Mapping[str, float], limit: float) -> Finding:
    error, norm = row["train/prob_error"], row["train/grad_norm"]
    remedy = "remove any rollout.vllm.* or train.megatron.* setting, and try rollout.vllm.enforce_eager=true"
    if error is None or not error < limit:
        return failed(f"train/prob_error is {error}, not under {limit}: vLLM and the trainer disagree", remedy)
    if row["train/skipped_updates"] or not norm:
        return failed("the gradient is zero or not finite", remedy)
    return passed(f"train/prob_error {error:.6f} (limit {limit}), train/grad_norm {norm:.3g}")
