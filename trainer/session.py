"""Builds everything that the loop works with, and puts it where the last attempt stopped."""

import contextlib
import gc
import os
from typing import TYPE_CHECKING, Any

from trainer.batch.samples import Sample
from trainer.batch.state import State
from trainer.config import Config
from trainer.models import adapters, vision
from trainer.models import teacher as teaching
from trainer.models.flops import Flops
from trainer.models.parallel import RolloutLayout, TrainLayout
from trainer.rollout import collector
from trainer.runtime.monitor import Monitor
from trainer.setup import Setup
from trainer.tracking.tracker import Journal

if TYPE_CHECKING:
    from trainer.checkpoints.restore import StoredCheckpoint
    from trainer.rollout.vllm.engine import VllmEngine


class Session(Setup):
    """A rank that only generates has no `policy`, `learner` or `saver`."""

    def __init__(self, config: Config, device_kind: str, monitor: Monitor) -> None:
        super().__init__(config, device_kind, monitor)
        # The engines can be imported only now that the device has prepared the process for them.
        from trainer import backends
        from trainer.checkpoints import restore
        from trainer.checkpoints.saver import Checkpointer
        from trainer.learner import Learner
        from trainer.placement import one_step_off
        from trainer.placement.apart import Apart
        from trainer.placement.colocated import Colocation
        from trainer.weights.transfer import Shifted, Transfer

        assert self.training
        self.prompts, attempt, device, model = self.training, monitor.attempt, self.device, self.base.architecture
        fingerprint, self.flops = self.prompts.dataset.fingerprint, Flops(model)
        wiser = self.pretrained(config.teacher_model, "teacher.path") if config.teacher_model else None
        if wiser:
            teaching.check(self.base.folder, model, wiser.folder, wiser.architecture)
        if wiser and self.prompts.dataset.pictured:
            vision.check_rows(config, self.prompts.dataset.pictured, model, wiser.architecture)
        layout = TrainLayout.of(config, model, attempt.ranks, wiser.architecture if wiser else None)
        rollout = RolloutLayout.of(config, model, attempt.ranks) if config.generates else None
        attempt.say(f"training with {layout}" + (f"; generating with {rollout}" if rollout else ""))
        found = restore.find(config, fingerprint, self.world, attempt) if self.trains else None

        # The engine measures the free memory as it starts, so it comes first. Each leaves the device to the next.
        engine = self._engine(rollout) if rollout and self.generates else None
        teacher = (
            backends.teacher(config, wiser, model.vocabulary, layout.ranks, device, monitor.heartbeat)
            if wiser
            else None
        )
        if self.trains:
            with self.base.stored.leaving(found.replaces(config)) if found else contextlib.nullcontext():
                self.policy = backends.policy(config, self.base, layout, device, monitor.heartbeat)
            self.learner = Learner(config, self.policy, self.world, device.micro_batch_tokens)
            self.saver = Checkpointer(config, fingerprint, self.policy, self.world, device, monitor)
        source = self.policy.source if self.trains else backends.source(config, self.base, layout, device)
        synced = [*model.weights, *adapters.factors(adapters.for_engine(model, config, device.dtype.itemsize))]
        self.colocation: Any
        self.sides = one_step_off.InTurn(self)
        if rollout and config.generators:
            target = Shifted(rollout, layout.ranks)
            transfer = Transfer(synced, source, target, device, config.rollout.bucket_mib, self.bridge)
            self.colocation = Apart(self.policy if self.trains else None, engine, transfer, device, monitor)
            self.sides = one_step_off.OneStepOff(self, self.colocation)
        elif rollout and engine:
            transfer = Transfer(synced, source, rollout, device, config.rollout.bucket_mib)
            self.colocation = Colocation(self.policy, (engine, transfer), teacher, device, monitor)
        else:
            self.colocation = Colocation(self.policy, None, None, device, monitor)

        self.state, self.samples = State(), list[Sample]()
        if found:
            self._continue(found, fingerprint)
        self.state, self.resumed = self.everyone.broadcast((self.state, found is not None))
        self.journal = Journal(config, attempt, self.state, self.resumed)
        self.everyone.barrier()
        monitor.seconds.clear()
        monitor.seconds.update(self.state.seconds)

    def _engine(self, layout: RolloutLayout) -> "VllmEngine":
        from trainer.rollout.vllm.engine import VllmEngine

        gc.freeze()  # vLLM collects garbage again and again, and would walk through every imported module each time
        place = {"RANK": str(self.world.rank), "WORLD_SIZE": str(self.world.size)}  # among the generating ranks
        before = {name: os.environ[name] for name in place}
        os.environ.update(place)
        engine = VllmEngine(self.config, self.base, self.device, layout)
        os.environ.update(before)
        return engine

    def _continue(self, found: "StoredCheckpoint", fingerprint: str) -> None:
        self.state = found.load(self.policy, fingerprint)
        self.samples = found.samples(collector.kept_by(self.world, self.config.algorithm, self.state.underway))
        collector.restore_images(self)
        self.saver.newest = "" if found.forked else found.path.name
        self.monitor.save_seconds = found.manifest["save_seconds"]
        self.monitor.attempt.say(f"continuing from {found.path}")

    def close(self) -> None:
        if self.trains:
            self.saver.wait()
        self.journal.close()
        super().close()
