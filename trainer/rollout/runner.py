"""Plays and scores episodes, for training and for evaluation."""

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from trainer.batch.partition import Partition
from trainer.batch.samples import Sample
from trainer.config import Config
from trainer.core import files
from trainer.core.errors import BrokenRewardError
from trainer.environments import specs
from trainer.prompts.stream import Prompt
from trainer.records.samples import End
from trainer.rewards import Score
from trainer.rollout.engine import InferenceEngine, Sampling
from trainer.rollout.episode import Episode, Label
from trainer.rollout.fault_notices import FaultNotices
from trainer.rollout.group_calls import GroupCalls
from trainer.rollout.multi_turn.saved import SavedEpisodes
from trainer.rollout.outages import Retries, ScoringHistory, wait_for
from trainer.rollout.player import Player
from trainer.rollout.scoring import Call, Scorer, Verdict
from trainer.runtime.distributed import ControlGroup
from trainer.runtime.monitor import Monitor

MEND = "fix it, then resume with --refresh-code"
BROKEN_AFTER_PROMPTS = 4  # of a source of a mixture, if every response to them has failed and none ever succeeded


@dataclass(frozen=True)
class RolloutRunner:
    """Plays this rank's episodes. Its methods and their errors are collective, but for `new_episodes` and `resume`."""

    config: Config
    player: Player
    scorer: Scorer | None  # None if the environment gives all rewards
    world: ControlGroup
    monitor: Monitor
    saved: SavedEpisodes | None = None  # without it, a stop discards a round that is being generated
    history: ScoringHistory = field(default_factory=ScoringHistory)
    notices: FaultNotices = field(default_factory=FaultNotices)
    group_sources: Collection[str] = ()  # the keys of the sources whose reward scores a whole group at once
    totals: Counter[str] = field(default_factory=Counter)  # each named source's prompts and scores in this attempt

    @functools.cached_property
    def views(self) -> dict[str, Config]:
        return {view.origin.key: view for view in self.config.views}

    def use_weights(self, version: int) -> None:
        """Learn after how many optimizer updates the weights that generate from now on were taken."""
        if self.saved:
            self.saved.use_weights(version)

    def start(self, label: Label, prompts: Mapping[int, Prompt], partition: Partition) -> list[Episode]:
        """Begin this rank's episodes, with whatever the last attempt has saved of them."""
        episodes = self.new_episodes(label, prompts, partition)
        if self.saved:
            self.saved.track(label, episodes, partition)
        return episodes

    def new_episodes(self, label: Label, prompts: Mapping[int, Prompt], partition: Partition) -> list[Episode]:
        """Return an episode for each id that this rank owns and whose group is in `prompts`."""
        episodes = []
        for id in partition.ids_of(self.world.rank):
            group, index = partition.locate(id)
            if prompt := prompts.get(group):
                sample = Sample(id, prompt.tokens, [], row=prompt.index, group=group, index=index, images=prompt.images)
                episodes.append(self.resume(label, prompt, sample))
        return episodes

    def resume(self, label: Label, prompt: Prompt, sample: Sample) -> Episode:
        """Return the episode of an existing sample, such as one that a checkpoint holds unscored."""
        limit = self.views[prompt.source].new_tokens(label[0]) if prompt.source else None
        return Episode(self.config.seed, label, prompt, sample, max_new_tokens=limit)

    def generate(self, engine: InferenceEngine, episodes: Sequence[Episode], sampling: Sampling, scored: bool) -> int:
        """Play the episodes to their end, report those that failed, and return the decode steps."""
        steps = self.play(engine, episodes, sampling, scored)
        self.player.review(episodes)
        return steps

    def play(
        self,
        engine: InferenceEngine,
        episodes: Sequence[Episode],
        sampling: Sampling,
        scored: bool,
        keep_cache: bool = False,
    ) -> int:
        """Call `Player.play`. If `scored`, an episode's scoring starts as soon as it, or its group, is complete."""
        complete: dict[int, dict[int, Call]] = defaultdict(dict)  # by group and index
        sizes = {"train": self.config.algorithm.samples_per_prompt, "eval": self.config.eval.samples_per_prompt}

        def ended(episode: Episode) -> None:
            if not (scored and self.scorer and self._calls_reward[episode.prompt.source]):
                return
            call, group = self.player.reward_call(episode), complete[episode.sample.group]
            if episode.prompt.source in self.group_sources:
                group[episode.sample.index] = call
                if len(group) < sizes[episode.split]:
                    return
                call = Call.of_group([group[index] for index in sorted(group)])
            episode.pending = self.scorer(call)

        sampling = replace(sampling, stop=tuple(self.config.rollout.stop))
        return self.player.play(engine, episodes, sampling, ended, keep_cache)

    def score(self, episodes: Sequence[Episode], partition: Partition) -> None:
        """Give every episode its verdict: the sum of the environment's rewards and the reward function's."""
        for episode in episodes:
            fault = episode.transcript and episode.transcript.fault
            episode.verdict = Verdict(None, str(fault)) if fault else None
        played = [episode for episode in episodes if not episode.verdict]
        rewarded = [episode for episode in played if self._calls_reward[episode.prompt.source]]
        verdicts = self._rewards(self.scorer, rewarded, partition) if self.scorer else {}
        for episode in played:
            verdict = verdicts.get(episode.sample.id, Verdict(Score(0.0)))
            if episode.transcript and verdict.score:
                own = episode.transcript.score
                verdict = Verdict(Score(own.reward + verdict.score.reward, own.details | verdict.score.details))
            episode.verdict = verdict
        if self.config.is_mixture:
            self._check_sources(episodes)

    def close(self, completed: bool) -> None:
        """End the attempt: save the episodes that the next one needs, and say how often the reward has failed."""
        if self.saved:
            self.saved.close(completed)
        self.notices.summarise(self.world, self.monitor)

    @functools.cached_property
    def _calls_reward(self) -> dict[str, bool]:
        return {key: view.calls_reward for key, view in self.views.items()}

    def _rewards(self, scorer: Scorer, episodes: Sequence[Episode], partition: Partition) -> dict[int, Verdict]:
        """Return what the reward function says about each episode, by sample id."""
        single = [episode for episode in episodes if episode.prompt.source not in self.group_sources]
        calls, pending = [self.player.reward_call(e) for e in single], [episode.pending for episode in single]
        groups = None
        if self.group_sources:
            grouped = [episode for episode in episodes if episode.prompt.source in self.group_sources]
            groups = GroupCalls.gather(
                {e.sample.id: self.player.reward_call(e) for e in grouped}, partition, self.world
            )
            started = {episode.sample.group: episode.pending for episode in grouped if episode.pending}
            calls, pending = [*calls, *groups.calls.values()], [*pending, *map(started.get, groups.calls)]
        results = self._call_reward(scorer, calls, pending)
        verdicts = {episode.sample.id: result for episode, result in zip(single, results, strict=False)}
        return verdicts | (groups.scatter(results[len(single) :]) if groups else {})

    def _call_reward(
        self, scorer: Scorer, calls: Sequence[Call], started: Sequence[Future[Verdict] | None]
    ) -> list[Verdict]:
        """Wait for the result of each call, outlasting an outage if need be, and report the faults."""
        world, monitor = self.world, self.monitor
        results = wait_for(
            [future or scorer(call) for future, call in zip(started, calls, strict=True)], world, monitor
        )
        if failed := world.any(any(result.score is None for result in results))[0]:
            Retries(self.config, scorer, world, monitor, self.history, calls, results).run()
        # Faults are counted by response.
        sources = [call.source for call in calls for _ in call.members or [call]]
        verdicts = [result for call, result in zip(calls, results, strict=True) for _ in call.members or [call]]
        if failed:
            self._report_faults(sources, verdicts)
        self.history.add(calls, results)
        self.notices.count(sources, verdicts)
        return results

    def _report_faults(self, sources: Sequence[str], results: Sequence[Verdict]) -> None:
        faults = [(source, result.error) for source, result in zip(sources, results, strict=True) if not result.score]
        failed, total = self.world.sum([len(faults), len(results)])
        if failed:
            first = self.notices.report(dict(reversed(faults)), int(failed), self.world, self.monitor)
            if failed == total and not self.config.is_mixture:
                raise BrokenRewardError(f"reward={self.config.reward}: failed on every response ({first}); {MEND}")

    def _check_sources(self, episodes: Sequence[Episode]) -> None:
        """Fail if nothing of a mixture's round has a score, or if one source has never had any."""
        own = Counter(f"scored {episode.prompt.source}" for episode in episodes if episode.score)
        own.update(f"drawn {episode.prompt.source}" for episode in episodes if not episode.sample.index)
        sums = self.world.sum_by_name({**own, "scored": sum(bool(episode.score) for episode in episodes)})
        self.totals.update({name: int(count) for name, count in sums.items()})
        for key, view in self.views.items():
            never = not self.totals[f"scored {key}"] and self.totals[f"drawn {key}"] >= BROKEN_AFTER_PROMPTS
            if never and self._was_scored_before(view):
                never, self.totals[f"scored {key}"] = False, 1
            if f"drawn {key}" in sums and (never or not sums["scored"]):
                failed = [(e.end, e.verdict.error) for e in episodes if e.prompt.source == key and e.verdict]
                end, error = next(each for some in self.world.all_gather(failed[:1]) for each in some)
                setting = specs.setting(view) if end is End.FAILED else view.origin.explain(f"reward={view.reward}")
                raise BrokenRewardError(f"{setting}: failed on every response ({error}); {MEND}")

    def _was_scored_before(self, view: Config) -> bool:
        """Return whether an earlier attempt has logged a reward of this source."""
        name = f"{view.origin.split}/{view.origin.name}/reward"
        rows = files.read_rows(self.config.run_dir / "metrics.jsonl") if self.world.rank == 0 else []
        return self.world.broadcast(any(name in row for row in rows))
