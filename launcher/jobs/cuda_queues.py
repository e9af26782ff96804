"""Sets CUDA_DEVICE_MAX_CONNECTIONS, the number of a GPU's hardware work queues, for the runs that need one queue.

With one queue, kernels start in the order in which they were issued. Megatron's tensor and context parallelism rely on
that to overlap collectives with computation, on GPUs before Blackwell. Elsewhere it only hinders overlap.
"""

import os

from launcher import console
from launcher.config.profiles import MAX_CONNECTIONS
from launcher.config.settings import Training

BLACKWELL = 10.0


def environment(settings: Training, device: str) -> dict[str, str]:
    """Return the variable if the run needs it and `cluster.env` does not name it. A harmful value gets a notice."""
    cluster, train = settings.cluster, settings.train
    if device != "cuda" or (settings.eval.only and settings.generates):
        return {}
    parallel = train.backend == "megatron" and (train.tp > 1 or train.cp > 1)
    needed = parallel and (cluster.compute_capability or 0) < BLACKWELL
    if needed and MAX_CONNECTIONS not in cluster.env:
        return {MAX_CONNECTIONS: "1"}
    value = cluster.env.get(MAX_CONNECTIONS) or os.environ.get(MAX_CONNECTIONS)
    source = f"cluster.env.{MAX_CONNECTIONS}" if cluster.env.get(MAX_CONNECTIONS) else f"your shell's {MAX_CONNECTIONS}"
    if value == "1" and train.backend == "fsdp":
        console.notice(f"{source}=1 keeps train.backend=fsdp from overlapping communication with computation; unset it")
    elif needed and value not in (None, "1"):
        console.notice(f"{source}={value}: Megatron needs 1 to overlap the collectives of train.tp and train.cp")
    return {}
