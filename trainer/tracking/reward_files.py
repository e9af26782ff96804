"""Tells the user when the files beside the reward change while the reward is using them."""

from collections.abc import Mapping

from trainer.records.inputs import Inputs, listed
from trainer.tracking.base import Logger, Start


class RewardFilesLogger(Logger):
    """Looks at the files after each step. If they had changed before the attempt began, it uses the copies."""

    def __init__(self, start: Start) -> None:
        self._attempt = start.attempt
        pinned = Inputs.of(start.config, start.attempt).get("reward", start.config.reward)
        self._in_use = pinned if pinned and not pinned.changes().changed else None

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._in_use and (changed := self._in_use.changes().changed):
            self._in_use = None
            self._attempt.notice(
                f"reward: {listed(changed)} changed by step {step}; a reward that reads its files at each call now "
                "sees the change, and later attempts will use the run's copy"
            )
