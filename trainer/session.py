"""Builds everything that the loop works with, and puts it where the last attempt stopped."""

import gc

from trainer import rounds
from trainer.config import Config
from trainer.control.monitor import Monitor
from trainer.journal import Journal
from trainer.models import teacher as teaching
from trainer.models import vision
from trainer.parallel import RolloutLayout, TrainLayout
from trainer.samples import Sample
from trainer.setup import Setup
from trainer.state import State


class Session(Setup):
    def __init__(self, config: Config, device_kind: str, monitor: Monitor) -> None:
        super().__init__(config, device_kind, monitor)
        # The engines can be imported only now that the device has prepared the process for them.
        from trainer.checkpoints import restore
        from trainer.checkpoints.saver import Saver
        from trainer.colocation.transfer import Transfer
        from trainer.colocation.turns import Colocation
        from trainer.learner import Learner
        from trainer.policy.megatron import Policy
        from trainer.policy.teacher import Teacher

        assert self.training
        self.prompts, attempt, device, model = self.training, monitor.attempt, self.device, self.base.architecture
        fingerprint = self.prompts.dataset.fingerprint
        wiser = self.pretrained(config.teacher_model, "teacher.path") if config.teacher_model else None
        if wiser:
            teaching.check(self.base.folder, model, wiser.folder, wiser.architecture)
        if wiser and self.prompts.dataset.pictured:
            vision.check_rows(config, self.prompts.dataset.pictured, model, wiser.architecture)
        layout = TrainLayout.of(config, model, attempt.ranks, wiser.architecture if wiser else None)
        rollout = RolloutLayout.of(config, model, attempt.ranks) if config.generates else None
        attempt.say(f"training with {layout}" + (f"; generating with {rollout}" if rollout else ""))
        found = restore.find(config, fingerprint, self.world, attempt)

        # The engine measures the free memory as it starts, so it comes first. Each leaves the device to the next.
        engine = teacher = None
        if rollout:
            from trainer.rollout.engine import Engine

            gc.freeze()  # vLLM collects garbage again and again, and would walk through every module each time
            transfer = Transfer(model.weights, layout, rollout, device, config.rollout.bucket_mib)
            engine = Engine(config, self.base, device, rollout), transfer
        if wiser:
            its_layout = TrainLayout.of_teacher(config, wiser.architecture, attempt.ranks)
            teacher = Teacher(config, wiser, model.vocabulary, its_layout, device, monitor.beat)
        self.policy = Policy(config, self.base, layout, device, monitor.beat)
        self.colocation = Colocation(self.policy, engine, teacher, device, monitor)
        self.learner = Learner(config, self.policy, self.world, device.micro_batch_tokens)
        self.saver = Saver(config, fingerprint, self.policy, self.world, monitor)

        self.state, self.samples = State(), list[Sample]()
        if found:
            self.state = found.load(self.policy, fingerprint)
            self.samples = found.samples(rounds.kept_by(self.world, config.algorithm, self.state.underway))
            rounds.restore_images(self)
            self.saver.newest = "" if found.forked else found.path.name
            monitor.save_seconds = found.manifest["save_seconds"]
            attempt.say(f"continuing from {found.path}")
        self.resumed = found is not None
        self.journal = Journal(config, attempt, self.state, self.resumed)
        self.world.barrier()
        monitor.seconds.clear()
        monitor.seconds.update(self.state.seconds)

    def close(self) -> None:
        self.saver.wait()
        self.journal.close()
        super().close()
