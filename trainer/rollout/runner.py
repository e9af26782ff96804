"""Plays and scores episodes, for training and for evaluation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from trainer.batch.partition import Partition
from trainer.batch.samples import Sample
from trainer.config import Config
from trainer.core.errors import BrokenRewardError
from trainer.prompts.stream import Prompt
from trainer.rewards import Score
from trainer.rollout.engine import InferenceEngine, Sampling
from trainer.rollout.episode import Episode, Label
from trainer.rollout.fault_notices import FaultNotices
from trainer.rollout.multi_turn.saved import SavedEpisodes
from trainer.rollout.outages import Retries, ScoringHistory, wait_for
from trainer.rollout.player import Player
from trainer.rollout.scoring import Call, Scorer, Verdict
from trainer.runtime.distributed import ControlGroup
from trainer.runtime.monitor import Monitor


@dataclass(frozen=True)
class RolloutRunner:
    """Plays this rank's episodes. All methods but `resume` are collective, and so are their errors."""

    config: Config
    player: Player
    scorer: Scorer | None  # None if the environment gives all rewards
    world: ControlGroup
    monitor: Monitor
    saved: SavedEpisodes | None = None  # without it, a stop discards a round that is being generated
    history: ScoringHistory = field(default_factory=ScoringHistory)
    notices: FaultNotices = field(default_factory=FaultNotices)

    def use_weights(self, version: int) -> None:
        """Learn after how many optimizer updates the weights that generate from now on were taken."""
        if self.saved:
            self.saved.use_weights(version)

    def start(self, label: Label, prompts: Mapping[int, Prompt], partition: Partition) -> list[Episode]:
        """Begin an episode for each id that this rank owns and whose group is in `prompts`."""
        episodes = []
        for id in partition.ids_of(self.world.rank):
            group, index = partition.locate(id)
            if prompt := prompts.get(group):
                sample = Sample(id, prompt.tokens, [], row=prompt.index, group=group, index=index, images=prompt.images)
                episodes.append(self.resume(label, prompt, sample))
        if self.saved:
            self.saved.track(label, episodes, partition)
        return episodes

    def resume(self, label: Label, prompt: Prompt, sample: Sample) -> Episode:
        """Return the episode of an existing sample, such as one that a checkpoint holds unscored."""
        return Episode(self.config.seed, label, prompt, sample)

    def generate(self, engine: InferenceEngine, episodes: Sequence[Episode], sampling: Sampling, scored: bool) -> None:
        """Fill in each episode's sample. If `scored`, its scoring starts as soon as it is complete."""

        def ended(episode: Episode) -> None:
            if scored and self.scorer:
                episode.pending = self.scorer(self.player.reward_call(episode))

        self.player.play(engine, episodes, replace(sampling, stop=tuple(self.config.rollout.stop)), ended)

    def score(self, episodes: Sequence[Episode]) -> None:
        """Give every episode its verdict: the sum of the environment's rewards and the reward function's."""
        for episode in episodes:
            fault = episode.transcript and episode.transcript.fault
            episode.verdict = Verdict(None, str(fault)) if fault else None
        played = [episode for episode in episodes if not episode.verdict]
        verdicts = self._call_reward(self.scorer, played) if self.scorer else [Verdict(Score(0.0))] * len(played)
        for episode, verdict in zip(played, verdicts, strict=True):
            if episode.transcript and verdict.score:
                own = episode.transcript.score
                verdict = Verdict(Score(own.reward + verdict.score.reward, own.details | verdict.score.details))
            episode.verdict = verdict

    def close(self, completed: bool) -> None:
        """End the attempt: save the episodes that the next one needs, and say how often the reward has failed."""
        if self.saved:
            self.saved.close(completed)
        self.notices.summarise(self.world, self.monitor)

    def _call_reward(self, scorer: Scorer, episodes: Sequence[Episode]) -> list[Verdict]:
        """Wait for the reward of each episode, outlasting an outage if need be, and report the faults."""
        world, monitor = self.world, self.monitor
        calls = [self.player.reward_call(episode) for episode in episodes]
        pending = [episode.pending or scorer(call) for episode, call in zip(episodes, calls, strict=True)]
        results = wait_for(pending, world, monitor)
        if world.any(any(result.score is None for result in results))[0]:
            Retries(self.config, scorer, world, monitor, self.history, calls, results).run()
            self._report_faults(calls, results)
        self.history.add(calls, results)
        self.notices.count([call.source for call in calls], results)
        return results

    def _report_faults(self, calls: Sequence[Call], results: Sequence[Verdict]) -> None:
        faults = [(call.source, result.error) for call, result in zip(calls, results, strict=True) if not result.score]
        failed, total = self.world.sum([len(faults), len(results)])
        if failed:
            first = self.notices.report(dict(reversed(faults)), int(failed), self.world, self.monitor)
            if failed == total:
                raise BrokenRewardError(
                    f"reward={self.config.reward}: failed on every response ({first}); fix it, then resume with "
                    "--refresh-code"
                )
