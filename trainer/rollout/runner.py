"""Plays episodes for training and evaluation: the engine generates each response, and an environment scores it."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from trainer.batch.partition import Partition
from trainer.batch.samples import Sample
from trainer.config import Config
from trainer.core import seeds
from trainer.core.errors import Stop, UserError
from trainer.prompts.stream import Prompt
from trainer.rewards import Score
from trainer.rollout.engine import InferenceEngine, Request, Sampling, generate
from trainer.rollout.environment import Environment, EnvironmentFactory, StepResult
from trainer.runtime.distributed import ControlGroup
from trainer.runtime.monitor import Monitor

# What some episodes are for and when they are played, such as ("train", 3). It is a part of their seeds.
Label = tuple[Any, ...]


@dataclass
class Episode:
    environment: Environment
    prompt: Prompt
    seed: int  # for sampling
    sample: Sample  # its response is empty until it has been generated
    result: Future[StepResult] | None = None

    @property
    def score(self) -> Score | None:
        """Return the score, which is None if the episode was not scored or its reward failed."""
        return self.result.result().score if self.result else None


@dataclass(frozen=True)
class RolloutRunner:
    """Plays this rank's episodes. `generate` and `score` are collective, and raise `Stop` on all ranks or on none."""

    config: Config
    make_environment: EnvironmentFactory
    decode: Callable[[list[int]], str]  # the text of a response, without special tokens
    world: ControlGroup
    monitor: Monitor

    def start(self, label: Label, prompts: Mapping[int, Prompt], partition: Partition) -> list[Episode]:
        """Begin an episode for each id that this rank owns and whose group is in `prompts`."""
        episodes = []
        for id in partition.ids_of(self.world.rank):
            group, index = partition.locate(id)
            if group in prompts:
                episode = self.resume(label, prompts[group], Sample(id, [], [], group=group, index=index))
                sample, prompt = episode.sample, episode.prompt
                sample.prompt, sample.row, sample.images = prompt.tokens, prompt.index, prompt.images
                episodes.append(episode)
        return episodes

    def resume(self, label: Label, prompt: Prompt, sample: Sample) -> Episode:
        """Return the episode of an existing sample, such as one that a checkpoint holds unscored."""

        def seed(purpose: str) -> int:
            return seeds.derive(self.config.seed, purpose, *label, sample.group, sample.index)

        environment = self.make_environment(prompt, seed("reward"))
        return Episode(environment, environment.reset(), seed("sample"), sample)

    def generate(self, engine: InferenceEngine, episodes: Sequence[Episode], sampling: Sampling, scored: bool) -> None:
        """Fill in each episode's response. If `scored`, its scoring starts as soon as it is complete.

        A stop discards all of them, because the other requests of a batch affect the last bits of each one's numbers.
        """
        waiting = {episode.sample.id: episode for episode in episodes}
        requests = [Request(id, e.sample.prompt, e.seed, sampling, e.sample.images) for id, e in waiting.items()]
        for completion in generate(engine, requests, self.monitor.keep_going):
            episode = waiting.pop(completion.id)
            episode.sample.response, episode.sample.rollout_logprobs = completion.tokens, completion.logprobs
            episode.sample.truncated = completion.truncated
            if scored:
                self._reply(episode)
        if self.world.any(bool(waiting))[0]:
            raise Stop

    def score(self, episodes: Sequence[Episode]) -> None:
        """Wait until every episode has its result, and report the rewards that failed."""
        results = [episode.result or self._reply(episode) for episode in episodes]
        waiting = set(results)
        while waiting:
            done, waiting = wait(waiting, timeout=0.1)
            if done:
                self.monitor.heartbeat()
            if self.monitor.should_stop():
                break
        if self.world.any(bool(waiting))[0]:
            raise Stop
        self._report_errors([result.result() for result in results])

    def records(self, episodes: Sequence[Episode], count: int) -> list[dict[str, Any]]:
        """Return up to `count` episodes as rows of a file in `samples/`, spread over as many prompts as possible."""
        chosen = sorted(episodes, key=lambda episode: (episode.sample.index, episode.sample.id))[:count]
        return [self._record(episode) for episode in sorted(chosen, key=lambda episode: episode.sample.id)]

    def _record(self, episode: Episode) -> dict[str, Any]:
        sample, row, score = episode.sample, episode.prompt.row, episode.score
        record = {"id": sample.id, "row": sample.row, "data_source": row.data_source, "prompt": row.messages}
        record |= {"images": list(map(str, row.images))} if row.images else {}
        record |= {"response": self._text(sample), "truncated": sample.truncated, "ground_truth": row.ground_truth}
        return record | {"reward": score and score.reward, "details": score and score.details}

    def _reply(self, episode: Episode) -> Future[StepResult]:
        episode.result = episode.environment.step(self._text(episode.sample))
        return episode.result

    def _text(self, sample: Sample) -> str:
        return self.decode(sample.response if sample.truncated else sample.response[:-1])

    def _report_errors(self, results: Sequence[StepResult]) -> None:
        errors = [result.error for result in results if result.score is None]
        failed, total = self.world.sum([len(errors), len(results)])
        if not failed:
            return
        first = self.world.broadcast(next(filter(None, self.world.gather(errors[0] if errors else None)), None))
        if failed == total:
            raise UserError(f"reward={self.config.reward}: failed on every response ({first}); fix it, then resume")
        message = f"{failed:.0f} reward call(s) failed, such as: {first}"
        self.monitor.attempt.say(message, on_this_rank=self.world.rank == 0)
