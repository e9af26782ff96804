"""Repeats the reward calls that failed, and waits while a service that the reward needs is away.

An error seldom says whether the service or the response is to blame. So a failed call is repeated between two replays
of calls that have succeeded before, which are called probes here. It counts as a fault only if they still succeed.
"""

import contextlib
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from trainer.config import Config
from trainer.core import files
from trainer.core.errors import RewardOutageError, Stop
from trainer.rewards.faults import Cause
from trainer.rollout.fault_notices import speaker
from trainer.rollout.scoring import Call, Scorer, Verdict
from trainer.runtime.distributed import ControlGroup
from trainer.runtime.monitor import Monitor

PROBES = 8  # for each data source
POLL_SECONDS, FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.1, 0.5, 15
# How long a call is repeated while its probes succeed, since a service may fail now and then without being away.
RETRY_SECONDS = {Cause.UNKNOWN: 1, Cause.SERVICE: 5}
UNPROBED_RETRY_SECONDS = 20  # the same, once for each source, when there is no probe and nothing points to a service
OUTAGES_FILE = "reward_outages.json"  # tells later attempts, which begin without probes, which sources use a service


Probe = tuple[Call, float]  # a call that has succeeded, with its reward


@dataclass
class ScoringHistory:
    """What one rank has learned about the reward in this attempt."""

    probes: dict[str, list[Probe]] = field(default_factory=lambda: defaultdict(list))  # by source
    using_services: set[str] = field(default_factory=set)  # sources
    never_scored: set[str] = field(default_factory=set)  # sources that have had their `UNPROBED_RETRY_SECONDS`
    outage_noticed: bool = False

    def add(self, calls: Sequence[Call], results: Sequence[Verdict]) -> None:
        for source, probes in _successes(calls, results).items():
            self.probes[source] = _varied(probes + self.probes[source])


def wait_for(futures: Sequence[Future[Verdict]], world: ControlGroup, monitor: Monitor) -> list[Verdict]:
    """Return the results once every rank has its own. This is collective, and raises `Stop` on all ranks or on none."""
    waiting = set(futures)
    while waiting:
        done, waiting = wait(waiting, timeout=POLL_SECONDS)
        if done:
            monitor.heartbeat()
        if monitor.should_stop():
            break
    if world.any(bool(waiting))[0]:
        raise Stop
    return [future.result() for future in futures]


def pause(seconds: float, world: ControlGroup, monitor: Monitor) -> None:
    """Wait, unless a stop is requested. This is collective, and raises `Stop` on all ranks or on none."""
    end = time.monotonic() + seconds
    while monitor.keep_going() and (left := end - time.monotonic()) > 0:
        time.sleep(min(left, POLL_SECONDS))
    if world.any(monitor.should_stop())[0]:
        raise Stop


@dataclass
class Retries:
    """The retries of one round's or one evaluation's calls. It replaces the entries of `results` as they change."""

    config: Config
    scorer: Scorer
    world: ControlGroup
    monitor: Monitor
    history: ScoringHistory
    calls: Sequence[Call]
    results: list[Verdict]
    _unsettled: list[int] = field(init=False)  # the failed calls that do not count as faults yet
    _healthy_since: dict[str, float] = field(default_factory=dict, init=False)  # by source: no sign of an outage since
    _last_recovery: float = field(default_factory=time.monotonic, init=False)

    def run(self) -> None:
        """Retry until each call has a score or counts as a fault. This is collective, and so are its errors."""
        patience, seconds, waited = 60 * self.config.scoring.outage_minutes, 0.0, False
        self._unsettled = [index for index, result in enumerate(self.results) if _may_recover(result)]
        while patience and self.world.any(bool(self._unsettled))[0]:
            pause(seconds, self.world, self.monitor)
            own = self._try(patience)
            expired = bool(own) and time.monotonic() - self._last_recovery >= patience
            reports = self.world.all_gather((own, expired))
            if away := {source: error for some, _ in reports for source, error in some.items()}:
                self._announce(away, give_up=any(expired for _, expired in reports))
                waited = True
            seconds = min(2 * seconds or FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS, patience / 4)
        if waited:
            speaker(self.world, self.monitor).say("the reward's service answers again")

    def _try(self, patience: float) -> dict[str, str]:
        """Repeat the unsettled calls once, and return an error for each source whose service seems to be away."""
        calls, results = self.calls, self.results
        probes = self._probes({calls[index].source for index in self._unsettled})
        away, silent = self._replay(probes)
        began = time.monotonic()
        repeated = [index for index in self._unsettled if calls[index].source not in silent]
        for index, result in zip(repeated, self._score(calls[index] for index in repeated), strict=True):
            results[index] = result
        recovering = {calls[index].source for index in repeated if results[index].score}
        self._last_recovery = time.monotonic() if recovering else self._last_recovery
        self._unsettled = [index for index in self._unsettled if _may_recover(results[index])]

        failing = defaultdict(list)
        for index in self._unsettled:
            failing[calls[index].source].append(results[index])
        away |= self._replay({source: probes[source] for source in failing if source not in away})[0]
        settled, doubtful = set(), self._doubtful()
        for source, failures in failing.items():
            seconds = self._retry_seconds(source, failures, bool(probes[source]), source in doubtful)
            if seconds is None:
                away.setdefault(source, max(failures, key=lambda failure: failure.cause is Cause.OUTAGE).error)
            if source in away or source in recovering:
                self._healthy_since.pop(source, None)
            elif time.monotonic() - self._healthy_since.setdefault(source, began) >= min(seconds or 0, patience):
                settled.add(source)
        self.history.never_scored |= {source for source in settled if not probes[source]}
        self._unsettled = [index for index in self._unsettled if calls[index].source not in settled]
        return {source: error for source, error in away.items() if source in failing}

    def _doubtful(self) -> set[str]:
        """Return the sources whose failures are too weak a sign of an outage without a probe. This is collective.

        Such a source has had faults before, or fails on a single row while the reward works on others.
        """
        failing = {(self.calls[index].source, self.calls[index].prompt.index) for index in self._unsettled}
        works = any(self.history.probes.values()) or any(result.score for result in self.results)
        all_failing, all_works, faulty = zip(
            *self.world.all_gather((failing, works, self.history.never_scored)), strict=True
        )
        rows = Counter(source for source, _ in set().union(*all_failing))
        return {source for source, count in rows.items() if count == 1 and any(all_works)}.union(*faulty)

    def _retry_seconds(self, source: str, failures: Sequence[Verdict], probed: bool, doubtful: bool) -> float | None:
        """Return how long to repeat a source's calls if no probe fails, or None if they point to an outage anyway."""
        history, causes = self.history, {failure.cause for failure in failures}
        if Cause.OUTAGE in causes:
            return None
        if probed:
            return max(RETRY_SECONDS[cause] for cause in causes)
        if Cause.SERVICE in causes:  # later calls may reuse the connection, and then show no sign of it
            history.using_services.add(source)
        if not doubtful and (source in history.using_services or source in self._earlier_outages()):
            return None
        return RETRY_SECONDS[Cause.UNKNOWN] if source in history.never_scored else UNPROBED_RETRY_SECONDS

    def _probes(self, sources: set[str]) -> dict[str, list[Call]]:
        """Return the probes of some sources. A rank that has none borrows another's, so this is collective."""
        world, known, recent = self.world, self.history.probes, _successes(self.calls, self.results)

        def own(source: str) -> list[Probe]:
            # Earlier rounds come first. During an outage, only calls that need no service succeed.
            return _varied(known[source] + recent[source])

        if lacking := set().union(*world.all_gather({source for source in sources if not own(source)})):
            offers = world.all_gather(set(filter(own, lacking)))
            for source in sorted(set().union(*offers)):
                lender = next(rank for rank, offered in enumerate(offers) if source in offered)
                lent = world.broadcast(own(source), lender)
                known[source] = known[source] or lent
        return {source: [call for call, _ in own(source)] for source in sources}

    def _replay(self, probes: dict[str, list[Call]]) -> tuple[dict[str, str], set[str]]:
        """Return an error for each source of which a probe fails, and the sources of which all do."""
        calls = list(itertools.chain(*probes.values()))
        results = list(zip(calls, self._score(calls), strict=True))
        errors = {call.source: result.error for call, result in results if _may_recover(result)}
        return errors, errors.keys() - {call.source for call, result in results if result.score}

    def _score(self, calls: Iterable[Call]) -> list[Verdict]:
        return wait_for([self.scorer(call) for call in calls], self.world, self.monitor)

    def _announce(self, away: dict[str, str], give_up: bool) -> None:
        config, attempt = self.config, speaker(self.world, self.monitor)
        if self.world.rank == 0 and away.keys() - (earlier := self._earlier_outages()):
            with contextlib.suppress(OSError):
                files.write_json(config.run_dir / OUTAGES_FILE, {"sources": sorted(earlier | away.keys())})
        source, error = min(away.items())
        limit = f"scoring.outage_minutes={config.scoring.outage_minutes:g}"
        if give_up:
            view = next((each for each in config.views if each.origin.name == source.partition("/")[0]), config)
            raise RewardOutageError(
                f"{view.origin.explain(f'reward={view.reward}')}: its service has been away for {limit} (data source "
                f"{source}: {error}). Restore the service. If a response itself causes this error, catch the "
                "error in the reward"
            )
        tell = attempt.say if self.history.outage_noticed else attempt.notice
        tell(f"the reward's service seems to be away (data source {source}: {error}); retrying for up to {limit}")
        self.history.outage_noticed = True

    def _earlier_outages(self) -> set[str]:
        with contextlib.suppress(OSError, ValueError):
            return set(files.read_json(self.config.run_dir / OUTAGES_FILE).get("sources", ()))
        return set()


def _may_recover(result: Verdict) -> bool:
    return result.score is None and result.cause is not Cause.COMPUTING


def _successes(calls: Sequence[Call], results: Sequence[Verdict]) -> dict[str, list[Probe]]:
    by_source = defaultdict(list)
    for call, result in zip(calls, results, strict=True):
        if result.score:
            by_source[call.source].append((call, result.score.reward))
    return by_source


def _varied(probes: Sequence[Probe]) -> list[Probe]:
    """Choose probes with different rewards and rows, because a reward may ask its service about only some responses."""
    rewards, rows = Counter[float](), Counter[tuple[float, int]]()

    def repeats[T](counter: Counter[T], key: T) -> int:
        counter[key] += 1
        return counter[key]

    by_row = sorted(probes, key=lambda probe: repeats(rows, (probe[1], probe[0].prompt.index)))
    chosen = sorted(by_row, key=lambda probe: repeats(rewards, probe[1]))[:PROBES]
    return [(call.without_pixels(), reward) for call, reward in chosen]
