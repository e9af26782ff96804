"""Plays episodes for training and evaluation: the engine generates each response, and an environment scores it."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from trainer.batch.partition import Partition
from trainer.batch.samples import Sample
from trainer.config import Config
from trainer.core import seeds
from trainer.core.errors import BrokenRewardError, Stop
from trainer.prompts.stream import Prompt
from trainer.rewards import Score
from trainer.rollout.engine import InferenceEngine, Request, Sampling, generate
from trainer.rollout.environment import Environment, EnvironmentFactory, StepResult
from trainer.rollout.fault_notices import FaultNotices
from trainer.rollout.outages import Call, Retries, ScoringHistory, wait_for
from trainer.runtime.distributed import ControlGroup
from trainer.runtime.monitor import Monitor

# What some episodes are for and when they are played, such as ("train", 3). It is a part of their seeds.
Label = tuple[Any, ...]


@dataclass
class Episode:
    environment: Environment
    prompt: Prompt
    seed: int  # for sampling
    reward_seed: int
    sample: Sample  # its response is empty until it has been generated
    reply: str = ""  # the response's text, once its scoring has started
    pending: Future[StepResult] | None = None
    result: StepResult | None = None

    @property
    def score(self) -> Score | None:
        """Return the score, which is None if the episode was not scored or its reward failed."""
        return self.result.score if self.result else None


@dataclass(frozen=True)
class RolloutRunner:
    """Plays this rank's episodes. `generate`, `score` and `close` are collective, and so are their errors."""

    config: Config
    make_environment: EnvironmentFactory
    decode: Callable[[list[int]], str]  # the text of a response, as the reward is to see it
    world: ControlGroup
    monitor: Monitor
    history: ScoringHistory = field(default_factory=ScoringHistory)
    notices: FaultNotices = field(default_factory=FaultNotices)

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
        return Episode(environment, environment.reset(), seed("sample"), seed("reward"), sample)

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
        """Wait until every episode has its result, outlasting an outage if need be, and report the faults."""
        world, monitor = self.world, self.monitor
        results = wait_for([episode.pending or self._reply(episode) for episode in episodes], world, monitor)
        calls = [Call(episode.prompt, episode.reward_seed, episode.reply) for episode in episodes]
        if world.any(any(result.score is None for result in results))[0]:
            Retries(self.config, self.make_environment, world, monitor, self.history, calls, results).run()
            self._report_faults(calls, results)
        self.history.add(calls, results)
        self.notices.count([call.source for call in calls], results)
        for episode, result in zip(episodes, results, strict=True):
            episode.result = result

    def close(self) -> None:
        """Say how often the reward has failed in this attempt."""
        self.notices.summarise(self.world, self.monitor)

    def records(self, episodes: Sequence[Episode], count: int) -> list[dict[str, Any]]:
        """Return up to `count` episodes as rows of a file in `samples/`, spread over as many prompts as possible."""
        ordered = sorted(episodes, key=lambda episode: (episode.sample.index, episode.sample.id))
        failed = [episode for episode in ordered if episode.result and not episode.score]
        chosen = choose_records([self._record(episode) for episode in ordered[:count] + failed], count)
        return sorted(chosen, key=lambda record: record["id"])

    def _record(self, episode: Episode) -> dict[str, Any]:
        sample, row, score = episode.sample, episode.prompt.row, episode.score
        record = {"id": sample.id, "row": sample.row, "data_source": row.data_source, "prompt": row.messages}
        record |= {"images": list(map(str, row.images))} if row.images else {}
        record |= {"response": self._text(sample), "truncated": sample.truncated, "ground_truth": row.ground_truth}
        record |= {"reward": score and score.reward, "details": score and score.details}
        return record | ({"error": episode.result.error} if episode.result and not score else {})

    def _reply(self, episode: Episode) -> Future[StepResult]:
        episode.reply = self._text(episode.sample)
        episode.pending = episode.environment.step(episode.reply)
        return episode.pending

    def _text(self, sample: Sample) -> str:
        return self.decode(sample.response if sample.truncated else sample.response[:-1])

    def _report_faults(self, calls: Sequence[Call], results: Sequence[StepResult]) -> None:
        faults = [(call.source, result.error) for call, result in zip(calls, results, strict=True) if not result.score]
        failed, total = self.world.sum([len(faults), len(results)])
        if failed:
            first = self.notices.report(dict(reversed(faults)), int(failed), self.world, self.monitor)
            if failed == total:
                raise BrokenRewardError(
                    f"reward={self.config.reward}: failed on every response ({first}); fix it, then resume with "
                    "--refresh-code"
                )


def choose_records(records: Sequence[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """Return the first `count` records, but make room for one reward fault of each data source."""
    faults = {record["data_source"]: record for record in reversed(records) if "error" in record}
    return list({record["id"]: record for record in (*faults.values(), *records)}.values())[:count]
