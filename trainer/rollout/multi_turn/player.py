"""The player for episodes of several turns. It outlasts an outage of the environment, and reports its failures."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from trainer.core.errors import BrokenRewardError, RewardOutageError, Stop
from trainer.environments import specs
from trainer.rewards.faults import Cause
from trainer.rollout import outages
from trainer.rollout.engine import InferenceEngine, Sampling
from trainer.rollout.episode import Episode, Transcript
from trainer.rollout.fault_notices import speaker
from trainer.rollout.multi_turn.course import Course, Steps
from trainer.rollout.multi_turn.scheduler import Scheduler
from trainer.rollout.player import Ended
from trainer.rollout.scoring import Call
from trainer.runtime.distributed import ControlGroup
from trainer.runtime.monitor import Monitor


@dataclass(frozen=True)
class MultiTurn:
    """A `Player` for runs with tools, an environment or an agent."""

    rules: Mapping[str, Course]  # by `Prompt.source`
    world: ControlGroup
    monitor: Monitor
    _noticed: dict[str, set[str]] = field(default_factory=dict, init=False)

    def play(
        self, engine: InferenceEngine, episodes: Sequence[Episode], sampling: Sampling, ended: Ended, keep_cache: bool
    ) -> int:
        """After a stop, every episode holds the turns that were complete.

        The engine's own count of steps depends on the environments' timing, so the longest episode's tokens count.
        """
        answers = {episode.sample.id: len(_transcript(episode).results) for episode in episodes}
        sampled = {episode.sample.id: episode.round_tokens for episode in episodes}
        settings = next(iter(self.rules.values())).config.rollout

        def steps(episode: Episode) -> Steps[None]:
            if _transcript(episode).fault or not episode.end:
                yield from self.rules[episode.prompt.source].steps(episode, sampling)
            if not (_transcript(episode).fault or episode.unfinished):
                ended(episode)

        def play_all(some: Sequence[Episode]) -> None:
            scheduler = Scheduler(engine, map(steps, some), settings, self.monitor.keep_going)
            all_ended = scheduler.run(keep_cache)
            # The stop signal itself makes calls fail, and the next attempt plays those episodes to their end.
            interrupted = self.monitor.stop_requested and any(_transcript(episode).fault for episode in some)
            if self.world.any(interrupted or not all_ended)[0]:
                raise Stop

        play_all(episodes)
        # One that has only been generated for says nothing about a service.
        tried = [e for e in episodes if not e.unfinished or len(_transcript(e).results) > answers[e.sample.id]]
        for review, own in self._reviews(tried):
            review.outlast_outage(own, play_all)
        # Without an allowance, the tokens that an earlier attempt has saved count too, as in an unbroken run.
        return max((e.round_tokens - sampled[e.sample.id] if e.allowance else e.length for e in episodes), default=0)

    def review(self, episodes: Sequence[Episode]) -> None:
        for review, own in self._reviews(episodes):
            review.report_failures(own)
            review.report_long_prompts(own)
            review.report_notices(own)

    def _reviews(self, episodes: Sequence[Episode]) -> Iterator[tuple["_Review", list[Episode]]]:
        for source, rules in self.rules.items():
            own = [episode for episode in episodes if episode.prompt.source == source]
            yield _Review(rules, self.world, self.monitor, self._noticed.setdefault(source, set())), own

    def reward_call(self, episode: Episode) -> Call:
        return self.rules[episode.prompt.source].reward_call(episode)

    def response_text(self, episode: Episode) -> str:
        return "\n".join(turn.reply for turn in _transcript(episode).turns)


@dataclass(frozen=True)
class _Review:
    """Looks at the episodes of one source after they have been played. Its public methods are collective."""

    rules: Course
    world: ControlGroup
    monitor: Monitor
    _noticed: set[str]  # the kinds of notice that this attempt has given

    def outlast_outage(self, episodes: Sequence[Episode], play_all: Callable[[Sequence[Episode]], None]) -> None:
        """Continue the episodes that could not reach a service, for as long as most of those that need one cannot.

        A failure that only a few episodes or a single row have may never pass, so those are left out instead.
        """
        minutes, began, pause = self.rules.config.scoring.outage_minutes, time.monotonic(), outages.FIRST_PAUSE_SECONDS
        while minutes:
            away = [episode for episode in episodes if self._awaits_service(_transcript(episode))]
            counts = [len(away), len({episode.sample.group for episode in away}), sum(map(self._was_served, episodes))]
            failed, groups, served, late = self.world.sum([*counts, time.monotonic() - began > 60 * minutes])
            if failed <= served or groups < min(2, self.rules.config.round_prompts):
                return
            error, limit = self._first_error(away), f"scoring.outage_minutes={minutes:g}"
            if late:
                raise RewardOutageError(f"{self._setting}: its service has been away for {limit} ({error}). Restore it")
            self._tell("outage", f"{self._setting}: its service seems to be away ({error}); retrying for up to {limit}")
            outages.pause(pause, self.world, self.monitor)
            pause = min(2 * pause, outages.LONGEST_PAUSE_SECONDS)
            play_all(away)

    def _awaits_service(self, transcript: Transcript) -> bool:
        return bool(transcript.fault and transcript.fault.cause is Cause.OUTAGE and self.rules.can_replay(transcript))

    def _was_served(self, episode: Episode) -> bool:
        """Return whether an episode has used the environment or a tool, and has had no failure."""
        transcript = _transcript(episode)
        return not transcript.fault and bool(self.rules.config.runs_task or transcript.results)

    def report_long_prompts(self, episodes: Sequence[Episode]) -> None:
        limit = self.rules.config.data.max_prompt_tokens
        longest = int(self.world.max([max((len(episode.sample.prompt) for episode in episodes), default=0)])[0])
        if longest > limit and "long" not in self._noticed:
            whose = "from the agent" if self.rules.config.agent else "from `reset`"
            text = (
                f"data.max_prompt_tokens={limit}: with the text {whose}, a prompt has {longest} tokens. It is "
                "played, but may leave less room for its turns; raise the setting"
            )
            self._tell("long", self.rules.config.origin.explain(text))

    def report_notices(self, episodes: Sequence[Episode]) -> None:
        """Give each kind of notice that an agent's calls have caused, once in an attempt."""
        if not self.rules.config.agent:
            return
        own = {kind: text for e in reversed(episodes) for kind, text in _transcript(e).notices.items()}
        own = {kind: text for kind, text in own.items() if kind not in self._noticed}
        if self.world.any(bool(own))[0]:
            every = {kind: text for some in reversed(self.world.gather(own)) for kind, text in some.items()}
            for kind, text in self.world.broadcast(every).items():
                self._tell(kind, f"{self._setting}: {text}")

    def report_failures(self, episodes: Sequence[Episode]) -> None:
        transcripts = [_transcript(episode) for episode in episodes]
        counts = [sum(bool(t.fault) for t in transcripts), sum(t.restarted for t in transcripts), len(episodes)]
        failed, restarted, total = map(int, self.world.sum(counts))
        if restarted:
            why = "answered their recorded replies differently" if self.rules.replays else "has `replay = False`"
            self._tell("restarted", f"{restarted} episode(s) started again, because {self._setting} {why}")
        if not failed:
            return
        error = self._first_error(episodes)
        if failed == total and not self.rules.config.origin.name:  # a step may have only one prompt of a named source
            raise BrokenRewardError(
                f"{self._setting}: failed in every episode ({error}); fix it, then resume with --refresh-code"
            )
        self._tell("failed", f"{self._setting}: failed in {failed} of {total} episodes, which are left out ({error})")

    def _first_error(self, episodes: Sequence[Episode]) -> str:
        own = next((str(fault) for episode in episodes if (fault := _transcript(episode).fault)), "")
        return self.world.broadcast(next(filter(None, self.world.gather(own)), ""))

    def _tell(self, kind: str, text: str) -> None:
        """Give a notice the first time in this attempt, and afterwards only a line in the log."""
        attempt = speaker(self.world, self.monitor)
        (attempt.say if kind in self._noticed else attempt.notice)(text)
        self._noticed.add(kind)

    @property
    def _setting(self) -> str:
        return specs.setting(self.rules.config)


def _transcript(episode: Episode) -> Transcript:
    episode.transcript = episode.transcript or Transcript()
    return episode.transcript
