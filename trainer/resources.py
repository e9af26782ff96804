"""What a rank sets up before any engine is imported: its device, process groups, reward, data and model files.

Only `build.py` and the entry points see this object. Each part of the trainer is given just the pieces that it uses.
"""

import functools
import os
from typing import TYPE_CHECKING, Any

from trainer import data, devices, rewards
from trainer.checkpoints import contents
from trainer.config import Config, Model
from trainer.data import Split, SplitRows, open_sources
from trainer.environments import columns
from trainer.export import awaited
from trainer.models import hub, vision
from trainer.prompts import splits
from trainer.prompts.seams import Seams
from trainer.records.inputs import Inputs
from trainer.rollout.pools import Pools
from trainer.runtime import communicators, distributed, lock
from trainer.runtime.compile_cache import CompileCache
from trainer.runtime.distributed import ControlGroup
from trainer.runtime.monitor import Monitor
from trainer.runtime.rescue import Rescue
from trainer.services.rank import Services

if TYPE_CHECKING:
    from trainer.weights.pretrained import Pretrained

MAX_REWARD_WORKERS = 8


def allocated_cpus() -> int:
    """Return the number of CPUs that the job has given this rank, which may be fewer than the host has."""
    visible = len(os.sched_getaffinity(0))
    return min(int(os.environ.get("RL_CPUS") or max(1, visible // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))), visible)


class Resources:
    """All ranks create it together. Cheap checks come first, so that a mistake costs only seconds."""

    def __init__(self, config: Config, device_kind: str, monitor: Monitor) -> None:
        self.config, self.monitor, attempt = config, monitor, monitor.attempt
        self.inputs = Inputs.of(config, attempt)
        if attempt.rank == 0:
            config.run_dir.mkdir(parents=True, exist_ok=True)
            lock.hold(config.run_dir)
            for notice in self.inputs.verify(config):
                attempt.notice(notice)
        self.compile_cache = CompileCache(config, attempt)
        self.trains = attempt.rank < config.training_ranks(attempt.ranks)
        self.generates = config.generates and not (config.generators and self.trains)

        self._store, self.services = None, None
        if config.services:  # users' code may need them as soon as it is imported
            self._store = distributed.open_store(attempt)
            address = distributed.own_address()
            self.services = Services(config, self.inputs, monitor, self._store.clone(), address, device_kind)

        workers = config.scoring.workers or min(allocated_cpus(), MAX_REWARD_WORKERS)
        workers *= config.calls_reward and self.generates
        views = config.views if self.generates else []
        self.pools = Pools(views, self.inputs, workers, config.generators or attempt.ranks)
        rows = {split: open_sources(config, split, pinned=self.inputs.data_files(config)) for split in config.splits}
        self.config = config = config.with_rows(len(rows["train"])) if "train" in rows else config
        self.pools.wait_until_ready()

        self.device = devices.select(
            device_kind, config.model.dtype, attempt.local_rank, allocated_cpus(), self.generates
        )
        self.compile_cache.fetch(self.device.description)  # the node's other ranks wait for this one as they connect
        # `world` has the ranks with this one's role. It differs from `all_ranks` only if some ranks only generate.
        self.world, self.all_ranks, self.weight_sync_group = self._connect()
        hardware = f"{self.device.description}, {self.device.dtype}"
        attempt.say(f"{attempt.ranks} rank(s) on {hardware}, {workers} reward worker(s) each")
        for split, split_rows in rows.items():
            for view, dataset in split_rows.sources:
                own_reward, taken = bool(rewards.locate(view.reward)), columns.taken(view, self.inputs.source(view))
                for notice in data.notices(view, split, dataset, own_reward, taken):
                    attempt.say(notice)

        if attempt.rank == 0:
            awaited.provide_fork(config)
        self.base = self.pretrained(config.model, "model.path", any(each.first_with_images for each in rows.values()))
        self.config = config = vision.recorded(config, self.base.architecture)
        if config.generates:
            self._agree_on_kernels()
        self.prompts, self.sources, _ = self._prepare(rows)
        for notice in self.base.notices(config):
            attempt.notice(notice)

    def pretrained(self, model: Model, key: str, images: bool = False) -> "Pretrained":
        """Open the model that the setting `key` names. Rank 0 downloads it, and the others find it in the cache.

        `images` says that the rows have some, which the settings do not yet say if the launcher did not write them.
        """
        from trainer.weights.pretrained import Pretrained  # which imports transformers, and takes seconds

        # However long the download takes, it is not a hang while bytes arrive.
        cache = hub.Cache(on_progress=self.monitor.heartbeat)
        fetched = None
        if self.all_ranks.rank == 0:
            awaited.provide_model(model.path, self.monitor.heartbeat)
            fetched = hub.fetch(model, key, cache)
        self.all_ranks.barrier()
        trained = functools.partial(contents.of_run, self.config.run_dir) if key == "model.path" else set
        folder = fetched or hub.fetch(model, key)
        return Pretrained(folder, model.path, key, self.config.train.backend, trained, images or model.sees)

    def close(self) -> None:
        """Wait until all ranks have finished writing, because the first one to exit ends the others."""
        self.pools.close()
        self.all_ranks.barrier()  # until here, the watchdog of a waiting rank hears that the others advance
        if self.services:
            self.services.close()
        self.monitor.disconnect()
        self.all_ranks.barrier()

    def _connect(self) -> tuple[ControlGroup, ControlGroup, Any]:
        monitor, attempt, backend = self.monitor, self.monitor.attempt, self.device.backend
        monitor.connect(store := distributed.connect(attempt, backend, self.config.generators, self._store))
        world = all_ranks = ControlGroup(monitor.enter)
        weight_sync_group = None
        if self.config.generators:
            all_ranks = ControlGroup(monitor.rejoin, distributed.spanning(attempt, distributed.BACKEND, store, "all"))
            weight_sync_group = distributed.spanning(attempt, backend, store, "weight-sync")
            communicators.warm_up([weight_sync_group], self.device.torch_device)  # while both sides are still in step
        self.rescue = Rescue(store.clone(), [world, all_ranks], monitor)
        monitor.nodes = all_ranks.all_gather(attempt.node)
        return world, all_ranks, weight_sync_group

    def _agree_on_kernels(self) -> None:
        """Make the generating ranks agree on compiled graphs and kernels, before vLLM is imported."""

        def first_problem(own: str) -> str:
            return self.world.broadcast(next(filter(None, self.world.gather(own)), ""))

        notice = ""
        if self.generates:
            self.compile_cache.drop_partial_graphs(self.world)
            notice = self.device.choose_kernels(self.base.architecture, self.config.rollout, first_problem)
        if notice := self.all_ranks.broadcast(notice, self.all_ranks.size - 1):  # the last rank always generates
            self.monitor.attempt.notice(notice)

    def _prepare(self, rows: dict[Split, SplitRows]) -> splits.Splits:
        base, attempt = self.base, self.monitor.attempt

        def report(notice: str) -> None:  # only the rank that draws a row learns that it is skipped
            attempt.say(f"notice: {notice}", on_this_rank=True) if attempt.rank else attempt.notice(notice)

        config, tools = self.inputs.with_template(self.config), self.pools.tools
        prepared = splits.prepare(config, rows, base.folder, base.architecture, base.tokenizer, report, tools)
        stop_tokens = list(prepared.sources[0].chat.stop_tokens)
        for source in (each for each in prepared.sources if tools.get(each.view.origin.key) or each.view.agent):
            stop_tokens += Seams(source.chat, base.tokenizer, config.rollout.max_observation_tokens).stop_tokens
        base.stop_also(list(dict.fromkeys(stop_tokens)))
        for notice in prepared.notices:
            attempt.say(notice)
        return prepared
