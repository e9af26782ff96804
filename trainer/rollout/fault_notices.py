"""Tells the user which data sources the reward fails on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from trainer.core.attempt import Attempt
from trainer.rollout.scoring import Verdict
from trainer.runtime.distributed import ControlGroup
from trainer.runtime.monitor import Monitor

MAX_NAMED_SOURCES = 10


def speaker(world: ControlGroup, monitor: Monitor) -> Attempt:
    """Return the attempt such that the first of the scoring ranks speaks. With `rollout.gpus`, that is not rank 0."""
    return replace(monitor.attempt, rank=world.rank)


@dataclass
class FaultNotices:
    """Counts one rank's reward faults in this attempt. `report` and `summarise` are collective."""

    _calls: Counter[str] = field(default_factory=Counter)  # by source
    _faults: Counter[str] = field(default_factory=Counter)
    _examples: dict[str, str] = field(default_factory=dict)  # the first error of each source, on the first rank

    def count(self, sources: Sequence[str], results: Sequence[Verdict]) -> None:
        self._calls.update(sources)
        self._faults.update(source for source, result in zip(sources, results, strict=True) if not result.score)

    def report(self, errors: dict[str, str], failed: int, world: ControlGroup, monitor: Monitor) -> str:
        """Log a round's faults, given an error for each source that has some on this rank. Return one of the errors."""
        attempt = speaker(world, monitor)
        errors = {source: error for some in reversed(world.gather(errors)) for source, error in some.items()}
        first = world.broadcast(next(iter(errors.values()), ""))
        attempt.say(f"{failed} reward call(s) failed, such as: {first}")
        for source, error in errors.items():
            if source not in self._examples and len(self._examples) < MAX_NAMED_SOURCES:
                attempt.notice(f"the reward fails on responses of data source {source}, such as: {error}")
            self._examples.setdefault(source, error)
        return first

    def summarise(self, world: ControlGroup, monitor: Monitor) -> None:
        """Give the attempt's totals for the sources with the most faults."""
        faults = sum(world.all_gather(self._faults), Counter[str]()).most_common(MAX_NAMED_SOURCES)
        calls = world.sum([self._calls[source] for source, _ in faults]) if faults else []
        for (source, failed), total in zip(faults, calls, strict=True):
            speaker(world, monitor).notice(
                f"the reward failed on {failed} of {total:.0f} responses of data source {source} in this attempt "
                f"({self._examples.get(source)}). They gave no learning signal, and count as incorrect in evaluations"
            )
