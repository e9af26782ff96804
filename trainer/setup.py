"""What a rank has before any engine starts: its device, the other ranks, the reward, the data and the tokenizer."""

import functools
import os
from typing import TYPE_CHECKING

from trainer import devices
from trainer.config import Config, Model
from trainer.data import open_split
from trainer.models import hub, vision
from trainer.prompts import image_processing
from trainer.prompts.chat import Chat
from trainer.prompts.stream import PromptStream
from trainer.rewards.pool import RewardPool
from trainer.runtime import communicators, distributed, lock
from trainer.runtime.compile_cache import CompileCache
from trainer.runtime.monitor import Monitor

if TYPE_CHECKING:
    from trainer.weights.pretrained import Pretrained

MAX_REWARD_WORKERS = 8


def allocated_cpus() -> int:
    """This rank's CPUs: what the job was given, not what the host has."""
    visible = len(os.sched_getaffinity(0))
    return min(int(os.environ.get("RL_CPUS") or max(1, visible // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))), visible)


class Setup:
    def __init__(self, config: Config, device_kind: str, monitor: Monitor) -> None:
        """Cheap checks come first, so that a mistake costs seconds."""
        self.config, self.monitor, attempt = config, monitor, monitor.attempt
        if attempt.rank == 0:
            config.run_dir.mkdir(parents=True, exist_ok=True)
            lock.hold(config.run_dir)
        self.compiled = CompileCache(config.run_dir, attempt)
        self.compiled.fetch()
        self.trains = attempt.rank < attempt.ranks - config.generators
        self.generates = config.generates and not (config.generators and self.trains)
        workers = (config.scoring.workers or min(allocated_cpus(), MAX_REWARD_WORKERS)) * (
            config.scores and self.generates
        )
        self.pool = RewardPool(config.reward, attempt.reward_snapshot, workers, config.scoring.timeout_seconds)
        training = None if config.eval.only else open_split(config, "train")
        held_out = open_split(config, "eval") if config.evaluates else None
        self.pool.wait_until_ready()

        self.device = devices.select(
            device_kind, config.model.dtype, attempt.local_rank, allocated_cpus(), self.generates
        )
        config.training_ranks(attempt.ranks)
        monitor.connect(store := distributed.connect(attempt, self.device.backend, config.generators))
        self.everyone = self.world = distributed.ControlGroup(monitor.enter)
        if config.generators:
            self.everyone = distributed.ControlGroup(
                monitor.rejoin, distributed.spanning(attempt, distributed.BACKEND, store, "everyone")
            )
            self.bridge = distributed.spanning(attempt, self.device.backend, store, "bridge")
            communicators.warm_up([self.bridge], self.device.torch_device)  # while both sides are still in step
        monitor.nodes = self.everyone.all_gather(attempt.node)
        attempt.say(
            f"{attempt.ranks} rank(s) on {self.device.description}, {self.device.dtype}, "
            f"{workers} reward worker(s) each"
        )
        for notice in (notice for dataset in (training, held_out) if dataset for notice in dataset.notices):
            attempt.say(notice)

        self.base = self.pretrained(config.model, "model.path")
        if config.generates:
            notice = self._prepare_engine() if self.generates else ""
            if notice := self.everyone.broadcast(notice, attempt.ranks - 1):  # the last rank always generates
                attempt.notice(notice)
        chat, whole = Chat(self.base.tokenizer, config.data), not config.generates
        self.base.stop_also(chat.stop_tokens)
        room = functools.partial(config.max_prompt_length, self.base.architecture.max_positions)
        order = config.seed if config.data.shuffle else None
        for where in (dataset.pictured for dataset in (training, held_out) if dataset and dataset.pictured):
            vision.check_rows(config, where, self.base.architecture)
        image_processor = image_processing.of(config, self.base.folder, self.base.architecture, self.base.tokenizer)
        self.training = PromptStream(training, chat, room("train"), order, whole, image_processor) if training else None
        # In a fixed order that mixes the sources, so that no rank gets all the long answers.
        self.held_out = PromptStream(held_out, chat, room("eval"), 0, whole, image_processor) if held_out else None

    def _prepare_engine(self) -> str:
        """Make the generating ranks agree on compiled graphs and kernels. Return a notice, if there is one."""

        def first_problem(own: str) -> str:
            return self.world.broadcast(next(filter(None, self.world.gather(own)), ""))

        self.compiled.drop_partial_graphs(self.world)
        return self.device.choose_kernels(self.base.architecture, self.config.rollout, first_problem)

    def pretrained(self, model: Model, key: str) -> "Pretrained":
        from trainer.weights.pretrained import Pretrained

        # The other ranks then find it in the cache. However long the download takes, it is no hang while bytes arrive.
        cache = hub.Cache(on_progress=self.monitor.heartbeat)
        fetched = hub.fetch(model, key, cache) if self.everyone.rank == 0 else None
        self.everyone.barrier()
        return Pretrained(fetched or hub.fetch(model, key), model.path, key, self.config.train.backend)

    def close(self) -> None:
        """No rank leaves before all have finished writing: the first exit ends the others."""
        self.pool.close()
        self.everyone.barrier()  # until here, a rank that waits hears that the others advance
        self.monitor.disconnect()
        self.everyone.barrier()
