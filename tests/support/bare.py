"""The training side without vLLM, so that one launch of some ranks can try many models and layouts."""

import gc
import os
from pathlib import Path

from tests.support.harness import Attempt, fork_server, free_port, merged, record


class Bare:
    """The parts of a rank that train."""

    def __init__(self, settings, world):
        from trainer import algorithms, backends, devices
        from trainer.config import Config
        from trainer.core import schema
        from trainer.export.gathered import Exporter
        from trainer.learner import Learner
        from trainer.models.parallel import TrainLayout
        from trainer.weights.pretrained import Pretrained

        self.config = config = schema.validate(Config, merged({"data": {"train": "unused"}}, settings))
        self.world, self.device = world, devices.select("cpu", config.model.dtype)
        self.base = Pretrained(
            Path(config.model.path), config.model.path, backend=config.train.backend, images=config.model.sees
        )
        teacher = config.teacher.path and Pretrained(Path(config.teacher.path), "teacher").architecture
        layout = TrainLayout.of(config, self.base.architecture, world.size, teacher)
        self.policy = backends.policy(config, self.base, layout, self.device, lambda: None)
        self.learner = Learner(
            config, algorithms.from_config(config), self.policy, world, self.device.micro_batch_tokens
        )
        self.exporter = Exporter(config, self.base, self.policy, self.device, world, lambda: None)


def weights_of(job):
    """The whole model on every rank, as a weight sync would give it to vLLM replicas of one rank each."""
    from trainer.models.parallel import RolloutLayout
    from trainer.weights.transfer import Transfer

    model, layout = job.base.architecture, job.policy.layout
    everyone = RolloutLayout(layout.ranks, 1, 1, layout.experts)
    transfer = Transfer(model.weights, job.policy.source, everyone, job.device, job.config.rollout.bucket_mib)
    stream = transfer.stream(job.policy.read, lambda: None)
    return {name: tensor.float().clone().numpy() for name, tensor in stream}


def _rank(variables, body, cases):
    os.environ.update(variables)
    descriptor = os.open(Path(variables["RL_ATTEMPT_DIR"]) / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    import torch.distributed as dist
    from megatron.core import parallel_state

    from trainer.core import attempt
    from trainer.runtime import distributed

    distributed.connect(attempt.Attempt.from_environment(), "gloo")
    everyone = distributed.ControlGroup()
    groups = dist.distributed_c10d._world.pg_map
    lasting = set(groups)
    gc.freeze()
    for settings in cases:
        everyone.rank or print(settings, flush=True)
        record("result", body(Bare(settings, everyone)))
        everyone.barrier()
        parallel_state.destroy_model_parallel()
        # Each gloo group has a thread that keeps polling, so those of earlier cases would slow down the later ones.
        for group in [group for group in groups if group not in lasting]:
            dist.destroy_process_group(group)
        gc.collect()
    os._exit(0)


def each_case(folder, ranks, body, cases):
    """What `body(bare)` returned, by case and rank. A case is settings with dotted keys."""
    shared = {"WORLD_SIZE": str(ranks), "MASTER_PORT": str(free_port()), "RL_ATTEMPT_DIR": str(folder)}
    launch = Attempt(folder, [])
    for rank in map(str, range(ranks)):
        variables = shared | {"RANK": rank, "LOCAL_RANK": rank}
        launch.processes.append(fork_server().Process(target=_rank, args=(variables, body, cases)))
        launch.processes[-1].start()
    assert launch.finish(timeout=60 + 30 * len(cases), fail_fast=True) == [0] * ranks
    by_rank = [launch.recorded("result", rank) for rank in range(ranks)]
    return list(zip(*by_rank, strict=True))


def respond(engine, prompts, temperature, new_tokens, keep_going=lambda: True):
    """Return a sample for each prompt that the engine completes. `prompts` is by id, which is also the seed."""
    from trainer.batch.samples import Sample
    from trainer.rollout.engine import Generation, Request, Sampling

    requests = [Request(id, prompt, id, Sampling(temperature, new_tokens)) for id, prompt in prompts.items()]
    completions = Generation(engine, requests, keep_going)
    return [Sample(each.id, prompts[each.id], each.tokens, each.logprobs, each.truncated) for each in completions]
