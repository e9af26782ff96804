"""Questions to Slurm. Each is one call, however many jobs it is about."""

import os
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

PATIENCE_SECONDS = 20
ACCOUNTING_PATIENCE_SECONDS = 5
ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT"),
}
KEPT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")


@dataclass(frozen=True)
class Row:
    """A job in the queue, or one attempt of a job in the accounts."""

    job_id: str
    state: str
    name: str
    workdir: str
    reason: str = ""
    end: int | None = None

    @property
    def live(self) -> bool:
        return self.state not in ENDED


def ask(*command: str, patience: float = PATIENCE_SECONDS) -> str | None:
    """A command's output, or None if it is missing, fails or is slow."""
    # The user's own defaults for these commands would filter or reshape the answer.
    shaping = re.compile(r"(SQUEUE|SACCT|SINFO|SCANCEL)_")
    env = {name: value for name, value in os.environ.items() if not shaping.match(name)} | {"SLURM_TIME_FORMAT": "%s"}
    try:
        done = subprocess.run(command, env=env, capture_output=True, timeout=patience, stdin=subprocess.DEVNULL)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return os.fsdecode(done.stdout) if done.returncode == 0 else None


def _table(text: str, columns: int) -> list[list[str]]:
    return [cells for line in text.split("\n") if len(cells := line.split("\t")) == columns]


def queue(*selection: str) -> list[Row] | None:
    """Jobs that the controller knows, those that have just ended included."""
    text = ask("squeue", "--noheader", "--all", "--states=all", "--format=%i\t%T\t%j\t%Z\t%r", *selection)
    return None if text is None else [Row(a, b, c, d, reason) for a, b, c, d, reason in _table(text, 5)]


def accounts(job_ids: Collection[str]) -> dict[str, list[Row]] | None:
    """Each job's attempts in order. These fields exist from Slurm 22.05 on; `--json` differs between versions."""
    fields, jobs = "--format=JobID,State,JobName,WorkDir,End", "--jobs=" + ",".join(job_ids)
    text = ask("sacct", "-nPDX", "--delimiter=\t", fields, jobs, patience=ACCOUNTING_PATIENCE_SECONDS)
    if text is None:
        return None
    rows = defaultdict(list)
    for job_id, state, name, workdir, end in _table(text, 5):
        rows[job_id].append(Row(job_id, state.split()[0], name, workdir, end=int(end) if end.isdigit() else None))
    return rows


def installed() -> bool:
    return shutil.which("sbatch") is not None


def has_segment() -> bool:
    return ask("sbatch", "--segment=1", "--version") is not None


def has_block_topology() -> bool | None:
    """Return whether Slurm knows the racks, without which `--segment` places nothing. None if it cannot be asked."""
    if (config := ask("scontrol", "show", "config")) is None:
        return None
    # From Slurm 25.05 on, topology.yaml may give each partition a topology of its own.
    return "topology/block" in config or "block:" in (ask("scontrol", "show", "topoconf") or "")


def node_sizes(partition: str | None) -> list[tuple[int, int, int]]:
    """CPUs, MiB and GPUs of each kind of node in a partition, or in the default one."""
    wanted = (partition or os.environ.get("SBATCH_PARTITION") or "").split(",")
    sizes = []
    for name, cpus, memory, gres in _table(ask("sinfo", "--noheader", "--exact", "--format=%P\t%c\t%m\t%G") or "", 4):
        if name.rstrip("*") in wanted or (wanted == [""] and name.endswith("*")):
            gpus = sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:,(]+)?:(\d+)(?=$|[,(])", gres)))
            sizes.append((int(cpus.rstrip("+")), int(memory.rstrip("+")), gpus))
    return sizes


def allocated_gpus(job_id: str) -> int:
    match = re.search(r"\s(?:Alloc)?TRES=\S*gres/gpu=(\d+)", ask("scontrol", "show", "job", job_id) or "")
    return int(match[1]) if match else 0


def leaking_variables(directives: Collection[str]) -> list[str]:
    """Variables that would override a script's directives, or shape its job after the one that we are in."""
    defaults = ("account", "partition", "qos", "reservation", "constraint")
    kept = {*KEPT_VARIABLES, *(f"SBATCH_{name.upper()}" for name in defaults if name not in directives)}
    pattern = r"(SLURMD?|SBATCH|SRUN|PMIX?|SUBMITIT(?!_PREEMPT))_.*"
    if "SLURM_JOB_ID" in os.environ:
        pattern += r"|RL_.*|OMP_NUM_THREADS|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
    return [name for name in os.environ if re.fullmatch(pattern, name) and name not in kept]
