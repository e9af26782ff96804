"""Repeats the reward calls and the episodes that were under way while one of the job's services was away."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from trainer.data.messages import Message
from trainer.data.rows import Row
from trainer.environments.chat import Agent, Agents, ChatCall, ChatReply, RefusalError
from trainer.environments.protocol import (
    Description,
    Environment,
    EnvironmentFaultError,
    Environments,
    StepResult,
    ToolCall,
)
from trainer.rewards import Score
from trainer.rewards.faults import Cause, Fault
from trainer.rollout.scoring import Call, Scorer, Verdict
from trainer.services.watch import Mark, Watch


@dataclass(frozen=True)
class WatchedScorer:
    """A `Scorer` whose result is never that of a call during which a service was away."""

    scorer: Scorer
    watch: Watch

    def __call__(self, call: Call) -> Future[Verdict]:
        result: Future[Verdict] = Future()

        def start() -> None:
            mark = self.watch.mark
            self.scorer(call).add_done_callback(functools.partial(review, mark))

        def review(mark: Mark, done: Future[Verdict]) -> None:
            failed = bool(done.exception()) or done.result().score is None
            _pass_on(done, self.watch.review(mark, failed), result, start)

        start()
        return result


@dataclass(frozen=True)
class WatchedEnvironments:
    """`Environments` whose instances fail with `Cause.RESTART` once a service has been away and is back."""

    environments: Environments
    watch: Watch

    @property
    def description(self) -> Description:
        return self.environments.description

    def open(self, row: Row, seed: int) -> Environment:
        return _WatchedEnvironment(self.watch, self.watch.mark, self.environments.open(row, seed))


@dataclass(frozen=True)
class _Watched:
    """The mark is from the episode's beginning, because a restarted server has also lost the episode's state."""

    watch: Watch
    mark: Mark

    def _watched[Result](self, future: Future[Result]) -> Future[Result]:
        result: Future[Result] = Future()
        error = EnvironmentFaultError(Fault("a service was restarted during the episode", Cause.RESTART))

        def review(done: Future[Result]) -> None:
            # Asking the supervisors takes some time, so a turn that seems well waits only if it is the last.
            if done.exception() or isinstance(done.result(), Score) or self.watch.mark != self.mark:
                dropped = self.watch.review(self.mark, failed=bool(done.exception()))
                _pass_on(done, dropped, result, lambda: result.set_exception(error))
            else:
                result.set_result(done.result())

        future.add_done_callback(review)
        return result


@dataclass(frozen=True)
class _WatchedEnvironment(_Watched):
    environment: Environment

    def reset(self) -> Future[list[Message]]:
        return self._watched(self.environment.reset())

    def step(self, reply: str, calls: Sequence[ToolCall]) -> Future[StepResult]:
        return self._watched(self.environment.step(reply, calls))

    def finish(self) -> Future[Score]:
        return self._watched(self.environment.finish())

    def close(self) -> None:
        self.environment.close()


@dataclass(frozen=True)
class WatchedAgents:
    """`Agents` whose runs fail as the instances of `WatchedEnvironments` do."""

    agents: Agents
    watch: Watch

    @property
    def description(self) -> Description:
        return self.agents.description

    def open(self, row: Row, seed: int) -> Agent:
        return _WatchedAgent(self.watch, self.watch.mark, self.agents.open(row, seed))


@dataclass(frozen=True)
class _WatchedAgent(_Watched):
    agent: Agent

    def next(self) -> Future[ChatCall | Score]:
        return self._watched(self.agent.next())

    def answer(self, answer: ChatReply | RefusalError) -> None:
        self.agent.answer(answer)

    def close(self) -> None:
        self.agent.close()


def _pass_on(done: Future[Any], dropped: Future[bool], result: Future[Any], instead: Callable[[], None]) -> None:
    """Give `result` the outcome of `done`, or call `instead` if the call turns out to have been `dropped`."""

    def decide(_: Future[bool]) -> None:
        try:
            instead() if dropped.result() else result.set_result(done.result())
        except Exception as error:
            result.set_exception(error)

    dropped.add_done_callback(decide)
