"""Fills a step's batch.

A round draws prompts, generates and scores their responses, and keeps the groups that are wanted. Without dynamic
sampling, one round is the whole batch.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from trainer.algorithms import Algorithm
from trainer.algorithms.advantages import Outcome
from trainer.batch.partition import Partition
from trainer.batch.samples import Sample
from trainer.batch.state import Position, RolloutBatch, TrainState
from trainer.config import Config
from trainer.models.flops import Flops
from trainer.prompts.mixture import Prompts
from trainer.prompts.stream import Prompt
from trainer.rollout import groups, logged
from trainer.rollout.engine import InferenceEngine, Sampling
from trainer.rollout.episode import Episode, Label
from trainer.rollout.groups import Comparison
from trainer.rollout.runner import RolloutRunner
from trainer.runtime.distributed import ControlGroup
from trainer.runtime.monitor import Monitor


class RolloutHost(Protocol):
    """What the collector needs from the place where it runs."""

    def acquire_engine(self) -> InferenceEngine:
        """Return the engine, awake and with the weights that are to generate."""

    def release_engine(self) -> None:
        """Learn that this batch needs the engine no more."""

    def log_samples(self, step: int, records: list[dict[str, Any]]) -> None:
        """Take some of the first round's responses, for `samples/`."""


@dataclass(frozen=True)
class RolloutCollector:
    """Collects batches of generated responses. It is collective over the ranks that generate."""

    config: Config
    algorithm: Algorithm
    prompts: Prompts
    runner: RolloutRunner
    flops: Flops
    world: ControlGroup
    monitor: Monitor
    # By the key of a mixture's source, because the penalty for length depends on the source's limit.
    algorithm_of: Mapping[str, Algorithm] = field(default_factory=dict)

    def collect(self, state: TrainState, host: RolloutHost) -> Iterator[None]:
        """Fill `state.batch`, and yield after each round, when the state can be saved.

        The batch is not full at the end only if dynamic sampling has found no usable group in all its rounds.
        """
        batch = state.batch
        while not batch.full:
            self._round(state, host)
            if not batch.full and self._out_of_rounds(batch):
                batch.fruitless_rounds = batch.rounds
                return
            yield

    def _round(self, state: TrainState, host: RolloutHost) -> None:
        settings, batch = self.config.algorithm, state.batch
        partition = batch.round_partition(self.config, self.world.size)
        label = ("train", state.step + 1, *([batch.rounds] if batch.rounds else []))
        if batch.has_unscored_round:
            episodes, position, steps = self._unscored(label, batch, partition), state.data_position, 0.0
        else:
            episodes, position, steps = self._generate(label, state, partition, host)
        if not self.runner.saved:  # a stop during the scoring would otherwise lose the responses
            _add_round(self.prompts, state, partition, episodes, position, steps)
        comparison = self._compare(episodes, partition, host)
        _add_round(self.prompts, state, partition, episodes, position, steps)
        self._report(state, episodes, comparison)
        if not batch.rounds:
            host.log_samples(state.step + 1, logged.some(episodes, self.runner.player, logged.count(self.config)))
        batch.rounds, batch.has_unscored_round = batch.rounds + 1, False
        kept: Collection[int] = partition.groups
        if settings.dynamic_sampling:
            kept = self._filter(batch, partition, comparison.zero_variance)
        else:
            self._keep_all(batch, partition)
        self._count_kept(state, episodes, kept, comparison)

    def _compare(self, episodes: Sequence[Episode], partition: Partition, host: RolloutHost) -> Comparison:
        """Score the episodes of whole groups, and give them their advantages."""
        if not self.algorithm.advantages:
            return Comparison(set(), {}, Counter())
        if not self.config.algorithm.dynamic_sampling:  # no round follows, so the trainer can return during the scoring
            host.release_engine()
        with self.monitor.phase("score"):
            self.runner.score(episodes, partition)
        return self._assign_advantages(episodes, partition)

    def _assign_advantages(self, episodes: Sequence[Episode], partition: Partition) -> Comparison:
        return groups.assign_advantages(episodes, self._advantages, partition, self.world)

    def _report(self, state: TrainState, episodes: Sequence[Episode], comparison: Comparison) -> None:
        """Write a round's episodes to `samples/`, and add them to the step's metrics."""
        label = ("train", state.step + 1, state.batch.rounds)
        logged.write_all(self.config, label, episodes, self.runner.player, self.world.rank)
        sums = comparison.counts | (groups.reward_sums(episodes, self.config) if self.algorithm.advantages else {})
        sums |= groups.episode_sums(episodes) if self.config.multi_turn else {}
        state.batch.add_sums(self.world.sum_by_name(sums | {"generated_flops": self._generation_flops(episodes)}))

    def _count_kept(
        self, state: TrainState, episodes: Sequence[Episode], kept: Collection[int], comparison: Comparison
    ) -> None:
        """Add the metrics that depend on which of a round's groups are kept."""
        batch = state.batch
        if isinstance(state.data_position, dict):
            firsts = {episode.sample.group: episode.prompt for episode in episodes if not episode.sample.index}
            batch.add_sums(self.world.sum_by_name(groups.prompt_sums(firsts, kept)))
        if batch.sums.get("reward_faults"):
            own = sum(count for group, count in comparison.uncompared.items() if group in kept)
            batch.add_sums({"uncompared_samples": self.world.sum([own])[0]})

    @property
    def _sampling(self) -> Sampling:
        rollout = self.config.rollout
        return Sampling(rollout.temperature, rollout.max_new_tokens, rollout.top_p, rollout.top_k, for_training=True)

    @property
    def _advantages(self) -> Mapping[str, Callable[[Sequence[Outcome]], list[float]]]:
        """The rule for each source's advantages."""
        every = {view.origin.key: self.algorithm for view in self.config.sources("train")} | dict(self.algorithm_of)
        return {key: algorithm.advantages for key, algorithm in every.items() if algorithm.advantages}

    def _generate(
        self, label: Label, state: TrainState, partition: Partition, host: RolloutHost
    ) -> tuple[list[Episode], Position, float]:
        """Return the next round's episodes, the position in the stream after its prompts, and its decode steps."""
        engine = host.acquire_engine()
        with self.monitor.phase("generate"):
            prompts, position = _draw(self.prompts, state, partition, self.world)
            episodes = self.runner.start(label, prompts, partition)
            steps = self.runner.generate(engine, episodes, self._sampling, self.algorithm.advantages is not None)
            return episodes, position, self.world.max([steps])[0]

    def _unscored(self, label: Label, batch: RolloutBatch, partition: Partition) -> list[Episode]:
        """Return the episodes of the unscored round that a checkpoint has brought."""
        unscored = [sample for sample in batch.samples if sample.group in partition.groups]
        prompts = {row: self.prompts[row] for row in {sample.row for sample in unscored}}
        return [self.runner.resume(label, prompts[sample.row], sample) for sample in unscored]

    def _filter(self, batch: RolloutBatch, partition: Partition, zero_variance: set[int]) -> Collection[int]:
        """Keep as many of the round's groups with unequal rewards as the batch needs, and close the gaps in the ids.

        Return the numbers that the kept groups had in the round.
        """
        settings, world, first = self.config.algorithm, self.world, partition.groups.start
        useless = set(world.flagged([group - first for group in zero_variance], len(partition.groups)))
        wanted = [group for group in partition.groups if group - first not in useless]
        renumbered = {old: new for new, old in enumerate(wanted[: settings.prompts_per_step - first], first)}
        new = [sample for sample in batch.samples if sample.group >= first]
        batch.samples = [sample for sample in batch.samples if sample.group < first]
        self._keep(batch, new, renumbered, len(partition.groups) - len(renumbered))
        return renumbered.keys()

    def _keep_all(self, batch: RolloutBatch, generated: Partition) -> None:
        """Make the round the whole batch, and send its samples from the ranks that generated them to their owners."""
        batch.groups, world = len(generated.groups), self.world
        owners = batch.partition(self.config.algorithm, world.size)
        by_peer: dict[int, list[Sample]] = {generated.owner_rank(id): [] for id in owners.ids_of(world.rank)}
        for sample in batch.samples:
            by_peer.setdefault(owners.owner_rank(sample.id), []).append(sample)
        batch.samples, batch.full = sorted(world.exchange_with(by_peer), key=lambda sample: sample.id), True

    def _keep(self, batch: RolloutBatch, samples: Sequence[Sample], numbers: Mapping[int, int], discarded: int) -> None:
        """Add the groups in `numbers` to the batch, under their new numbers. A full batch goes to its owners."""
        settings, world = self.config.algorithm, self.world
        batch.groups += len(numbers)
        partition = batch.partition(settings, world.size)
        batch.samples += [
            replace(sample, group=numbers[sample.group], id=partition.members(numbers[sample.group])[sample.index])
            for sample in samples
            if sample.group in numbers
        ]
        batch.add_sums({"discarded_prompts": discarded})
        if batch.groups == settings.prompts_per_step or (batch.groups and self._out_of_rounds(batch)):
            received = world.exchange(batch.by_owner(partition, world.size))
            batch.samples, batch.full = sorted(received, key=lambda sample: sample.id), True

    def _out_of_rounds(self, batch: RolloutBatch) -> bool:
        return batch.rounds - batch.fruitless_rounds >= self.config.algorithm.max_rounds

    def _generation_flops(self, episodes: Sequence[Episode]) -> float:
        """Return the FLOPs that generating these episodes took, with each group's prompt counted once."""
        samples = [each for episode in episodes if episode.length for each in episode.sample.sequences()]
        segments = [(len(sample.response) - 1 if sample.index else len(sample), len(sample)) for sample in samples]
        return self.flops.forward(segments, sum(episode.length for episode in episodes))


def read_conversations(config: Config, prompts: Prompts, state: TrainState, world: ControlGroup) -> None:
    """Fill `state.batch` with whole conversations, which need no generation. This is collective."""
    batch = state.batch
    partition = batch.round_partition(config, world.size)
    conversations, position = _draw(prompts, state, partition, world)
    batch.samples = [conversation.as_sample(group) for group, conversation in conversations.items()]
    _advance(prompts, state, partition, position)
    if isinstance(position, dict):
        batch.add_sums(world.sum_by_name(groups.prompt_sums(conversations, partition.groups)))
    batch.rounds, batch.groups, batch.full = 1, len(partition.groups), True


def _draw(
    prompts: Prompts, state: TrainState, partition: Partition, world: ControlGroup
) -> tuple[dict[int, Prompt], Position]:
    """Return the prompts of this rank's groups in a round, and the position in the stream after all ranks' prompts."""
    first = partition.groups.start
    own = dict.fromkeys(group - first for group in partition.groups_of(world.rank))
    drawn, position = prompts.draw(state.data_position, len(partition.groups), own, world.flagged)
    return {first + offset: prompt for offset, prompt in drawn.items()}, position


def _add_round(
    prompts: Prompts,
    state: TrainState,
    partition: Partition,
    episodes: Sequence[Episode],
    position: Position,
    decode_steps: float,
) -> None:
    """Put a generated round into the state, unless it is there already."""
    if not state.batch.has_unscored_round:
        _advance(prompts, state, partition, position)
        state.batch.samples += [episode.sample for episode in episodes]
        state.batch.add_sums({"decode_steps": decode_steps})
        state.batch.has_unscored_round = True


def _advance(prompts: Prompts, state: TrainState, partition: Partition, position: Position) -> None:
    state.batch.add_sums(prompts.skipped(state.data_position, position, len(partition.groups)))
    state.data_position = position
