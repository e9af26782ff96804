"""Starts the engines as a real run does, watches the memory of one turn, and trains one step."""

from collections.abc import Mapping
from pathlib import Path

import torch

from trainer import settings
from trainer.core import files
from trainer.devices import probes
from trainer.devices.probes import Memory, Probe
from trainer.doctor import folder, model
from trainer.records.findings import Finding, failed, passed, report
from trainer.runtime.monitor import Monitor
from trainer.session import Session

MOST_PROB_ERROR = {torch.float32: 1.001, torch.bfloat16: 1.05}


def examine(config_file: Path, monitor: Monitor) -> bool:
    attempt = monitor.attempt
    config, kind = settings.load(config_file)
    monitor.timeout = 60 * config.watchdog.startup_minutes
    if attempt.rank == 0:
        model.write(Path(config.model.path))
    folder.meet(attempt, "written")
    probe = probes.select(kind, attempt.local_rank)
    taken = probe.taken_bytes()
    session = Session(config, kind, monitor)

    from vllm.distributed import get_tensor_model_parallel_world_size

    from trainer import loop

    monitor.timeout = 60 * config.watchdog.minutes
    report(attempt, "engines", started(session.device.description, get_tensor_model_parallel_world_size()))
    report(attempt, "kernels", probe.kernels(session.device))
    with session.colocation.generating():
        generating = _memory(session, probe)
    training = _memory(session, probe)
    fit = report(attempt, "sleep", probe.sleep(taken, generating, training))
    fit &= report(attempt, "offload", offload(probe, generating, training))

    if not loop.train(session):
        return False
    # Only the rank that wrote the file is sure to see its end.
    rows = files.read_rows(config.run_dir / "metrics.jsonl") if attempt.rank == 0 else []
    row = session.world.broadcast(rows[-1:])[0]
    fit &= report(attempt, "training", step(row, MOST_PROB_ERROR[session.device.dtype]))
    session.close()
    return fit


def started(device: str, replica_ranks: int) -> Finding:
    text = f"vLLM and Megatron-Core start on {device}"
    if replica_ranks == 1:
        return passed(
            f"{text}; vLLM's tensor parallelism was not tried, which takes rollout.tp=2 and an even number of ranks"
        )
    return passed(f"{text}, and vLLM has replicas of {replica_ranks} ranks")


def _memory(session: Session, probe: Probe) -> Memory:
    parts = (session.policy.weights, session.policy.gradients, session.policy.optimizer_state)
    reserved = probe.reserved_bytes()
    return Memory(session.device.used_bytes(), reserved, sum(part.resident_bytes for part in parts))


def offload(probe: Probe, generating: Memory, training: Memory) -> Finding:
    if generating.trainer:
        problem = f"the trainer keeps {generating.trainer} of its {training.trainer} bytes while vLLM generates"
        return failed(problem, "drop any train.megatron.* setting, or report it as a fault of slurm-rl")
    return probe.offload(generating, training)


def step(row: Mapping[str, float], limit: float) -> Finding:
    error, norm = row["train/prob_error"], row["train/grad_norm"]
    remedy = "drop any rollout.vllm.* or train.megatron.* setting, and try rollout.vllm.enforce_eager=true"
    if error is None or not error < limit:
        return failed(f"train/prob_error is {error}, not under {limit}: vLLM and the trainer disagree", remedy)
    if row["train/skipped_updates"] or not norm:
        return failed("the gradient is zero or not finite", remedy)
    return passed(f"train/prob_error {error:.6f} (limit {limit}), train/grad_norm {norm:.3g}")
