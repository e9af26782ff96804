"""The processes in which a rank runs the rewards, tools and environments of all sources."""

import functools
from collections.abc import Sequence
from typing import Any

from trainer.config import Config
from trainer.environments.pool import EnvironmentPool
from trainer.records.inputs import Inputs
from trainer.rewards.calls import Limits
from trainer.rewards.pool import RewardPool


class Pools:
    """Starts the pools of some views, by the key of each one's source. Sources that run the same code share a pool."""

    def __init__(self, views: Sequence[Config], inputs: Inputs, workers: int, ranks: int = 1) -> None:
        """Each reward gets `workers` processes. `ranks` is the number that share the job's rate limit."""
        self.rewards: dict[str, RewardPool] = {}
        self.environments: dict[str, EnvironmentPool] = {}
        self._started: dict[str, tuple[Config, RewardPool | EnvironmentPool]] = {}
        limits = None
        for view in views:
            key, scoring = view.origin.key, view.scoring
            limits = limits or Limits(
                scoring.concurrency, scoring.calls_per_minute and scoring.calls_per_minute / ranks
            )
            if view.calls_reward:
                find = functools.partial(inputs.reward_folder, view)
                arguments = (view.reward, find(), workers, scoring.timeout_seconds, find, limits)
                self.rewards[key] = self._shared(view, arguments[:2], RewardPool, *arguments)
            if view.multi_turn:
                plan = (view.environment, view.environment_kwargs, view.tools, view.agent, view.rollout.max_turns)
                pinned = (inputs.with_environment_kwargs(view), inputs.source(view))
                rewarded = view.calls_reward or not view.scores
                self.environments[key] = self._shared(view, (*plan, rewarded), EnvironmentPool, *pinned)

    @property
    def tools(self) -> dict[str, list[dict[str, Any]]]:
        return {key: pool.description.tools for key, pool in self.environments.items()}

    def wait_until_ready(self) -> None:
        """Wait until all code is loaded. Raises UserError, which names the source, if some does not import."""
        for view, pool in self._started.values():
            with view.origin.explaining():
                pool.wait_until_ready()

    def close(self, wait: bool = False) -> None:
        for _, pool in self._started.values():
            pool.close(wait) if isinstance(pool, RewardPool) else pool.close()

    def _shared(self, view: Config, identity: object, kind: type, *arguments: Any) -> Any:
        if repr(identity) not in self._started:
            self._started[repr(identity)] = view, kind(*arguments)
        return self._started[repr(identity)][1]
