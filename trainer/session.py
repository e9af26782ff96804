"""Builds everything that the loop works with, and puts it where the last attempt stopped."""

import gc
import os

from trainer import devices, samples
from trainer.config import Config
from trainer.control import lock, world
from trainer.control.monitor import Monitor
from trainer.data import open_dataset
from trainer.data.prompts import Prompts
from trainer.journal import Journal
from trainer.models import hub
from trainer.parallel import RolloutLayout, TrainLayout
from trainer.rewards.pool import RewardPool
from trainer.state import State

MAX_REWARD_WORKERS = 8


def allocated_cpus() -> int:
    """This rank's CPUs: what the job was given, not what the host has."""
    visible = len(os.sched_getaffinity(0))
    return min(int(os.environ.get("RL_CPUS") or max(1, visible // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))), visible)


class Session:
    def __init__(self, config: Config, device_kind: str, monitor: Monitor) -> None:
        """Cheap checks come first, so that a mistake costs seconds."""
        self.config, self.monitor, attempt = config, monitor, monitor.attempt
        if attempt.rank == 0:
            config.run_dir.mkdir(parents=True, exist_ok=True)
            lock.hold(config.run_dir)
        workers = config.scoring.workers or min(allocated_cpus(), MAX_REWARD_WORKERS)
        self.pool = RewardPool(config.reward, attempt.reward_snapshot, workers, config.scoring.timeout_seconds)
        training = open_dataset(config.data.train, "train")
        held_out = open_dataset(config.data.held_out, "eval") if config.evaluates and config.data.held_out else None
        self.pool.wait_until_ready()

        self.device = devices.select(device_kind, config.model.dtype, attempt.local_rank, allocated_cpus())
        monitor.connect(world.connect(attempt, self.device.backend))
        self.world = world.World(monitor.enter)
        attempt.say(
            f"{attempt.ranks} rank(s) on {self.device.description}, {self.device.dtype}, "
            f"{workers} reward worker(s) each"
        )

        # The engines can be imported only now that the device has prepared the process for them.
        from trainer.checkpoints import restore
        from trainer.checkpoints.saver import Saver
        from trainer.colocation.transfer import Transfer
        from trainer.colocation.turns import Colocation
        from trainer.learner import Learner
        from trainer.policy.megatron import Policy
        from trainer.pretrained import Pretrained
        from trainer.rollout.answers import Tools
        from trainer.rollout.engine import Engine

        gc.freeze()  # vLLM collects garbage again and again, and would walk through every imported module each time
        fetched = hub.fetch(config.model) if attempt.rank == 0 else None  # the others then find it in the cache
        self.world.barrier()
        self.base = Pretrained(fetched or hub.fetch(config.model), config.model.path)
        model = self.base.architecture
        layout, rollout = TrainLayout.of(config, model, attempt.ranks), RolloutLayout.of(config, model, attempt.ranks)
        attempt.say(f"training with {layout}; generating with {rollout}")
        room = model.check_length(config.data.max_prompt_tokens, config.rollout.max_new_tokens)
        limit = room - config.rollout.max_new_tokens
        self.prompts = Prompts(training, self.base.tokenizer, limit, config.seed if config.data.shuffle else None)
        self.held_out = Prompts(held_out, self.base.tokenizer, limit, None) if held_out else None
        self.tools = Tools(config.seed, config.reward, self.base.tokenizer, self.pool, self.world, monitor)
        found = restore.find(config, training.fingerprint, self.world, attempt)

        # The engine measures the free memory as it starts, so it comes first, and sleeps while the policy is built.
        engine = Engine(config, self.base, self.device, rollout)
        self.policy = Policy(config, self.base, layout, self.device, monitor.beat)
        transfer = Transfer(model.weights, layout, rollout, self.device, config.rollout.bucket_mib)
        self.colocation = Colocation(self.policy, engine, transfer, self.device, monitor)
        self.learner = Learner(config, self.policy, self.world, self.device.micro_batch_tokens)
        self.saver = Saver(config, training.fingerprint, self.policy, self.world, monitor)

        algorithm = config.algorithm
        self.shares = samples.shares(
            algorithm.samples_per_step, algorithm.updates_per_step, self.world.rank, self.world.size
        )
        self.sample_ids = [id for share in self.shares for id in share]
        self.state, self.samples = State(), list[samples.Sample]()
        if found:
            self.state, self.samples = found.load(self.policy, training.fingerprint, set(self.sample_ids))
            self.saver.newest = "" if found.forked else found.path.name
            monitor.save_seconds = found.manifest["save_seconds"]
            attempt.say(f"continuing from {found.path}")
        self.resumed = found is not None
        self.journal = Journal(config, attempt, self.state, self.resumed)
        self.world.barrier()
        monitor.seconds.clear()
        monitor.seconds.update(self.state.seconds)

    def close(self) -> None:
        """No rank leaves before all have finished writing: the first exit ends the others."""
        self.saver.wait()
        self.journal.close()
        self.pool.close()
        self.monitor.disconnect()
        self.world.barrier()
