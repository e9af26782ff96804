"""The figures of a run's latest training steps, from which its diagnosis is made."""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from launcher.runs.history import Row
from trainer.config import Config
from trainer.records import derived

TOP_ACCURACY = 0.9


@dataclass(frozen=True)
class Window:
    """Some training steps in a row. A metric that a run does not report counts as 0."""

    config: Config
    rows: Sequence[Row]

    def last(self, count: int) -> Self:
        return replace(self, rows=self.rows[-count:])

    def values(self, metric: str) -> list[float]:
        return [row[metric] for row in self.rows if metric in row]

    def mean(self, metric: str) -> float:
        return statistics.fmean(self.values(metric) or [0])

    def _mean_of(self, figure: Callable[[Row], float]) -> float:
        return statistics.fmean([figure(row) for row in self.rows] or [0])

    @property
    def reward(self) -> float:
        return self.mean("train/reward")

    @property
    def accuracy(self) -> float | None:
        """The share of right answers, or None if the reward does not tell right from wrong."""
        if not derived.knows_correct(self.config, {name for row in self.rows for name in row}):
            return None
        if self.values("train/reward/acc"):
            return self.mean("train/reward/acc")
        wrong = self.config.reward_kwargs.get("wrong", 0) if self.config.reward == "math" else 0
        return (self.reward - wrong) / (1 - wrong)

    @property
    def score(self) -> float:
        """The accuracy if it is known, and otherwise the reward."""
        return self.reward if self.accuracy is None else self.accuracy

    def cut_off(self) -> float:
        """Return the share of the responses, episodes or turns that a limit ended."""
        episodes = self.episode_share()
        ended = self.mean("train/truncated_share") + episodes * self.mean("train/ended/max_turns")
        return min(max(ended, episodes * self.mean("train/cut_off_turn_share")), 1)

    def episode_share(self) -> float:
        """Return the share of the responses that are episodes. In a mixture, other sources may have single turns."""
        sources = self.config.sources("train")
        return sum(view.origin.weight * view.multi_turn for view in sources) / sum(v.origin.weight for v in sources)

    def cut_off_is_paid(self) -> bool:
        """Return whether the score is too high to come only from the responses that were not cut off."""
        return self.score > 1 - self.cut_off() + 0.2

    @property
    def short_of_top(self) -> bool:
        """Whether the task is known to be unsolved. Only an accuracy can show that."""
        return self.accuracy is not None and self.accuracy < TOP_ACCURACY

    def without_signal(self) -> float:
        """Return the share of the responses that teach nothing, because their group's rewards are equal."""
        algorithm = self.config.algorithm
        if not algorithm.dynamic_sampling:
            return self.mean("train/zero_advantage_share")

        def discarded(row: Row) -> float:
            """A full batch has all the signal that it needs, and its discarded prompts include the surplus."""
            kept, others = row.get("train/prompts", algorithm.prompts_per_step), row.get("train/discarded_prompts", 0)
            return others / max(kept + others, 1) if kept < algorithm.prompts_per_step else 0

        return self._mean_of(discarded)

    def _prompts(self, row: Row) -> float:
        kept = row.get("train/prompts", self.config.algorithm.prompts_per_step)
        return max(kept + row.get("train/discarded_prompts", 0), 1)

    def all_alike(self, kind: str) -> float:
        """Return the share of the prompts whose responses were all `right` or all `wrong`, if that can be known."""
        if self.accuracy is None:
            return 0
        return self._mean_of(lambda row: row.get(f"train/all_{kind}_prompts", 0) / self._prompts(row))

    def faults(self) -> float:
        """Return the share of the responses on which the reward or the environment failed."""
        per_prompt = self.config.algorithm.samples_per_prompt
        return self._mean_of(lambda row: row.get("train/reward_faults", 0) / self._prompts(row) / per_prompt)

    def faulty_sources(self) -> list[str]:
        """Return the data sources with reward faults, the one with the most first."""
        counts = Counter[str]()
        for name, count in (item for row in self.rows for item in row.items()):
            if name.startswith("train/") and (source := source_of(name, "reward_faults")) and count > 0:
                counts[source] += round(count)
        return [source for source, _ in counts.most_common()]

    def skipped_updates(self) -> float:
        return self.mean("train/skipped_updates") / self.config.algorithm.updates_per_step

    def without_lr(self) -> float:
        return self._mean_of(lambda row: row.get("train/lr") == 0)


def source_of(name: str, metric: str) -> str | None:
    """Return SOURCE if `name` is `train/SOURCE/metric` or `eval/SOURCE/metric`, and no part of a reward or loss."""
    source, _, last = name.partition("/")[2].rpartition("/")
    is_part = source == "loss" or "reward" in source.split("/")
    return source if source and last == metric and not is_part else None
