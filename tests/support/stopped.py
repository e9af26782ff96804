"""Runs that have been submitted to a stand-in for sbatch, for tests of what a later attempt would find."""

import json

from launcher.config import settings
from trainer.core import files, secrets
from trainer.data import open_sources, open_split
from trainer.environments.pool import EnvironmentPool
from trainer.environments.protocol import ToolCall
from trainer.records import catalog
from trainer.records.inputs import Inputs
from trainer.rewards.pool import RewardPool
from trainer.rollout.pools import Pools


class Stopped:
    """A run whose job has left the queue, with made-up checkpoints."""

    def __init__(self, user, *arguments):
        user.on_path("sbatch", "echo Submitted batch job $RANDOM")
        user.on_path("squeue", "exit 0")
        user("submit", "recipe=r.yaml", "cluster=h100", "name=a", "train.steps=6", *arguments)
        self.folder = user.folder / "runs/a"
        self.inputs = Inputs(self.folder, self.folder / "code/1")

    @property
    def config(self):
        return settings.load(self.folder / "config.yaml")

    def rows(self, split="train"):
        dataset = open_split(self.config, split, pinned=self.inputs.data_files(self.config))
        return [(dataset[index].data_source, dataset[index].ground_truth) for index in range(len(dataset))]

    def score(self):
        """Return what the reward gives in an attempt that starts now."""
        config = self.config
        pool = RewardPool(config.reward, self.inputs.reward_folder(config), 1, 30)
        try:
            pool.wait_until_ready()
            outcome = pool.submit(self.inputs.reward_kwargs(config), 0).result()
            assert hasattr(outcome, "details"), outcome
            return outcome.details
        finally:
            pool.close(wait=True)

    def play(self, *calls):
        """Return the prompt and the tools' results of an episode in an attempt that starts now."""
        config = self.config
        pool = EnvironmentPool(self.inputs.with_environment_kwargs(config), self.inputs.source(config))
        try:
            pool.wait_until_ready()
            environment = pool.open(open_split(config, "train")[0], 0)
            messages = environment.reset().result()
            messages += environment.step("", [ToolCall(name, {}) for name in calls]).result().observation
            return [message["content"] for message in messages]
        finally:
            pool.close()

    def save(self, step, **evaluation):
        (folder := self.folder / "checkpoints" / catalog.name_of(step, 0)).mkdir(parents=True)
        state = {"step": step, "underway": {}, "evaluation": evaluation}
        data = open_split(self.config, "train", pinned=self.inputs.data_files(self.config)).fingerprint
        catalog.write_manifest(folder, {"settings": self.config.identity(), "data": data, "state": state})
        (self.folder / "attempts/0001").mkdir(parents=True, exist_ok=True)
        files.write_note(
            self.folder / "attempts/0001/attempt",
            {"job": 1, "start": 1, "end": 2, "ranks": 1, "nodes": "n", "cause": "crash"},
        )
        files.write_note(self.folder / "attempts/0001/saved", {"step": step})
        return self

    def complete(self):
        (self.folder / "hf").mkdir()
        (self.folder / "hf/model.safetensors").write_text("trained")
        (self.folder / "completed").touch()
        return self


class StoppedMixture(Stopped):
    def training_data(self):
        return open_sources(self.config, "train", pinned=self.inputs.data_files(self.config))

    def scores(self, code=1):
        pools = Pools(self.config.views, Inputs(self.folder, self.folder / f"code/{code}"), 1)
        try:
            return {key: pool.submit({}, 0).result(120).reward for key, pool in pools.rewards.items()}
        finally:
            pools.close(wait=True)

    def save(self, step):
        (folder := self.folder / "checkpoints" / catalog.name_of(step, 0)).mkdir(parents=True)
        state, data = {"step": step, "underway": {}, "evaluation": {}}, self.training_data().fingerprint
        catalog.write_manifest(
            folder, {"settings": secrets.masked(self.config.identity()), "data": data, "state": state}
        )
        return self


def rows(*answers):
    return "".join(json.dumps({"prompt": f"{answer}?", "answer": answer}) + "\n" for answer in answers)
