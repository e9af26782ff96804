"""Tells the user when the files beside the reward change while the reward is using them."""

from collections.abc import Mapping

from trainer.records.inputs import Inputs, listed
from trainer.tracking.base import Logger, Start


class RewardFilesLogger(Logger):
    """Looks at the files after each step. If they had changed before the attempt began, it uses the copies."""

    def __init__(self, start: Start) -> None:
        self._attempt = start.attempt
        files = Inputs.of(start.config, start.attempt).reward_files(start.config)
        self._originals = files if files and not files.in_use() else None
        self._known = set(self._originals.changes().changed if self._originals else ())

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if (files := self._originals) and (changed := sorted(set(files.changes().changed) - self._known)):
            self._originals = None
            later = ", and later attempts will use the run's copy" * all(map(files.hides, changed))
            self._attempt.notice(
                f"reward: {listed(changed)} changed by step {step}; a reward that reads its files at each call now "
                f"sees the change{later}"
            )
