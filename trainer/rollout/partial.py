"""Partial rollouts: more groups are started than a step needs, and the unfinished ones continue under newer weights.

A round fills the free slots with new prompts, generates until enough groups have finished, and moves the oldest of
those into the batch. Generation is cut after a number of tokens per episode, so neither the clock, the number of ranks
nor the engine's scheduling decides what is trained on.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from trainer.batch import carried
from trainer.batch.carried import Carried
from trainer.batch.partition import Partition
from trainer.batch.state import Position, TrainState
from trainer.rollout import logged
from trainer.rollout.collector import RolloutCollector, RolloutHost
from trainer.rollout.engine import InferenceEngine
from trainer.rollout.episode import Episode, Transcript
from trainer.rollout.slots import SlotTable, allowances

FIRST_GUESS = 8  # the run's first round expects to need `rollout.max_new_tokens` divided by this


@dataclass(frozen=True)
class _Generation:
    """How a round's generation changes the state. It is applied only when the round is sure to count."""

    position: Position
    round_tokens: int
    sums: dict[str, float]


@dataclass(frozen=True)
class PartialCollector(RolloutCollector):
    """Collects batches from the groups that finish first."""

    # This rank's episodes in the slots, with their open environments and running reward calls. `TrainState.carried`
    # has a copy of them as of the last safe point.
    _episodes: list[Episode] = field(default_factory=list, init=False)

    def _round(self, state: TrainState, host: RolloutHost) -> None:
        settings, batch, slots = self.config.algorithm, state.batch, carried.slots(self.config, self.world.size)
        self._episodes[:] = self._episodes or map(self._restored, state.carried)
        if not (batch.rounds or batch.has_unscored_round):
            self._age()
        table, generation = self._table(), _Generation(state.data_position, state.round_tokens, {"decode_steps": 0})
        if not table.is_ready(self.config, state.step + 1):
            table, generation = self._play_until_ready(state, table, slots, host.acquire_engine())
        if not self.config.multi_turn:  # as in any round, so that a stop during the scoring does not lose the responses
            self._commit(state, generation)

        # With dynamic sampling, the rewards decide how many groups are needed.
        finished = table.oldest_finished.tolist()[: None if settings.dynamic_sampling else settings.prompts_per_step]
        scored = self._of(set(finished))
        self.runner.player.review(self._episodes)
        comparison = self._compare(scored, slots, host)
        useless = set()
        if settings.dynamic_sampling:
            useless = set(self.world.flagged(comparison.zero_variance, len(slots.groups)))
        kept = [slot for slot in finished if slot not in useless][: settings.prompts_per_step - batch.groups]
        leaving = self._of(gone := useless.union(kept))
        if len(gone) < len(finished):  # the others wait for the next step, and count towards its metrics
            comparison = self._assign_advantages(leaving, slots)

        self._episodes[:] = [episode for episode in self._episodes if episode.sample.group not in gone]
        self._commit(state, generation)
        self._report(state, leaving, comparison)
        if not batch.rounds:
            records = logged.some(leaving, self.runner.player, logged.count(self.config))
            first_owner = slots.owner_rank(slots.members(min(gone))[0])
            host.log_samples(state.step + 1, self.world.broadcast(records, first_owner))
        batch.rounds, batch.has_unscored_round = batch.rounds + 1, False
        self._count_kept(state, leaving, set(kept), comparison)
        self._add_to_batch(state, leaving, sorted(kept), len(useless))

    def _play_until_ready(
        self, state: TrainState, table: SlotTable, slots: Partition, engine: InferenceEngine
    ) -> tuple[SlotTable, _Generation]:
        config, step, sampling = self.config, state.step + 1, self._sampling
        with self.monitor.phase("generate"):
            position, sums = self._fill(state, table.to_fill(config, step), slots)
            expected, steps = state.round_tokens or -(-sampling.max_new_tokens // FIRST_GUESS), 0
            for number, tokens in enumerate(allowances(expected)):
                unfinished = [episode for episode in self._episodes if episode.unfinished]
                for episode in unfinished:
                    episode.allowance = episode.round_tokens + tokens
                own = self.runner.play(engine, unfinished, sampling, scored=True, keep_cache=number > 0)
                steps += int(self.world.max([own])[0])
                if (table := self._table()).is_ready(config, step):
                    break
        needed = max(table.tokens_for(config.algorithm.prompts_per_step), -(-expected // 2))
        for episode in self._episodes:
            lags, episode.round_tokens = episode.sample.lags or [], 0
            episode.sample.lags = lags + [0] * (len(episode.sample.response) - len(lags))
        return table, _Generation(position, needed, sums | {"decode_steps": steps})

    def _fill(self, state: TrainState, free: Sequence[int], slots: Partition) -> tuple[Position, dict[str, float]]:
        """Start a group in each of some slots. Return the stream's new position, and the sums of skipped rows."""
        own_slots, before = set(slots.groups_of(self.world.rank)), state.data_position
        own = {place for place, slot in enumerate(free) if slot in own_slots}
        drawn, position = self.prompts.draw(before, len(free), own, self.world.flagged) if free else ({}, before)
        label, prompts = ("train", state.step + 1, state.batch.rounds), {free[at]: drawn[at] for at in drawn}
        started = [replace(episode, unfinished=True) for episode in self.runner.new_episodes(label, prompts, slots)]
        self._episodes[:] = sorted([*self._episodes, *started], key=lambda episode: episode.sample.id)
        return position, self.prompts.skipped(before, position, len(free))

    def _age(self) -> None:
        """Begin a step: all tokens so far come from weights that are now one step older."""
        for episode in self._episodes:
            episode.sample.lags = [lag + 1 for lag in episode.sample.lags or ()]

    def _commit(self, state: TrainState, generation: _Generation) -> None:
        """Put the slots' episodes into the state, and the round's generation unless it is there already."""
        for episode in self._episodes:
            if episode.transcript and episode.transcript.fault:  # it gets another try, as it would after a resume
                episode.transcript.end, episode.transcript.fault, episode.unfinished = None, None, True
        state.carried = [
            Carried(replace(e.sample), e.label, e.unfinished, e.transcript.to_record() if e.transcript else None)
            for e in self._episodes
        ]
        if not state.batch.has_unscored_round:
            state.data_position, state.round_tokens = generation.position, generation.round_tokens
            state.batch.add_sums({"skipped_prompts": 0} | generation.sums)
            state.batch.has_unscored_round = True

    def _add_to_batch(self, state: TrainState, leaving: Sequence[Episode], kept: Sequence[int], discarded: int) -> None:
        batch, numbers = state.batch, {slot: group for group, slot in enumerate(kept, state.batch.groups)}
        self._keep(batch, [episode.sample for episode in leaving], numbers, discarded)
        if batch.full:
            lag = max((sample.lags[0] for sample in batch.samples if sample.lags), default=0)
            waiting = sum(not each.sample.index for each in state.carried)
            batch.add_sums({"max_lag": self.world.max([lag])[0], "carried_prompts": self.world.sum([waiting])[0]})
            left, config = batch.sums["carried_prompts"], self.config
            if left and state.step + 1 == config.train.steps and not config.algorithm.dynamic_sampling:
                self.monitor.attempt.notice(
                    f"train.steps={config.train.steps}: {left:.0f} prompts were started for later steps, and are not "
                    "trained on; resume with more steps to use them"
                )

    def _restored(self, stored: Carried) -> Episode:
        episode = self.runner.resume(stored.label, self.prompts[stored.sample.row], replace(stored.sample))
        transcript = Transcript.from_record(stored.transcript) if stored.transcript else None
        return replace(episode, unfinished=stored.unfinished, transcript=transcript)

    def _table(self) -> SlotTable:
        return SlotTable.of(self._episodes, self.config.round_prompts, self.world)

    def _of(self, slots: Collection[int]) -> list[Episode]:
        return [episode for episode in self._episodes if episode.sample.group in slots]
