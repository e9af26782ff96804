"""One evaluation of a model or a checkpoint, with no trainer: each rank reads its share straight into vLLM."""

from collections.abc import Iterator

import torch

from trainer import evaluation
from trainer.batch.state import State
from trainer.checkpoints import restore, shards
from trainer.checkpoints.trained import CheckpointWeights
from trainer.models import adapters
from trainer.models.parallel import RolloutLayout
from trainer.records import metrics
from trainer.rollout.vllm.engine import VllmEngine
from trainer.runtime.monitor import Stop
from trainer.setup import Setup
from trainer.tracking.tracker import Journal


def evaluate(run: Setup) -> bool:
    """False if it was asked to stop, and needs another attempt."""
    config, attempt = run.config, run.monitor.attempt
    layout = RolloutLayout.of(config, run.base.architecture, run.world.size)
    found = restore.find(config, "", run.world, attempt)
    step = found.manifest["state"]["step"] if found else 0
    trained = CheckpointWeights(
        config, run.base, shards.Reader(found.path, found.index) if found else None, run.device.dtype
    )
    engine = VllmEngine(config, run.base, run.device, layout)
    engine.wake("weights")
    engine.load(_shares(run, trained, layout))
    engine.wake("kv_cache")

    run.monitor.timeout = 60 * config.watchdog.minutes
    journal = Journal(config, attempt, State(), False)
    try:
        figures = evaluation.by_answering(run, engine, journal, step)
        journal.step(step, figures | metrics.of_time(run.monitor.seconds, run.world.size))
    except Stop:
        return False
    finally:
        journal.close()
    for name, value in sorted(figures.items()):
        attempt.say(f"{name} {value:.4g}")
    return True


def _shares(run: Setup, trained: CheckpointWeights, layout: RolloutLayout) -> Iterator[tuple[str, torch.Tensor]]:
    sent = adapters.for_engine(run.base.architecture, run.config, run.device.dtype.itemsize)
    unmerged = {weight.name for adapter in sent for weight in adapter.weights}
    for weight in [*run.base.architecture.weights, *adapters.factors(sent)]:
        if region := layout.share(weight, run.world.rank):
            values = trained.read(region, merged=weight.name not in unmerged)
            whole = torch.empty(weight.shape, dtype=values.dtype, device=run.device.torch_device)
            whole[region.index()] = values
            run.monitor.heartbeat()
            yield weight.name, whole
