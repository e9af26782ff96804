"""Tells the user when the files beside the reward, the environment or a tool change while the run is using them."""

from collections.abc import Mapping

from trainer.records import user_code
from trainer.records.inputs import Inputs, listed
from trainer.tracking.base import Logger, Start


class RewardFilesLogger(Logger):
    """Looks at the files after each step. If they had changed before the attempt began, it uses the copies."""

    def __init__(self, start: Start) -> None:
        self._attempt, inputs = start.attempt, Inputs.of(start.config, start.attempt)
        self._watched = {
            folder: (files, set(files.changes().changed))
            for folder in user_code.folders(start.config)
            if (files := inputs.files_of(folder)) and not files.in_use()
        }

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for folder, (files, known) in list(self._watched.items()):
            if changed := sorted(set(files.changes().changed) - known):
                del self._watched[folder]
                reader = "a reward" if folder.key == "reward" else "code"
                later = ", and later attempts will use the run's copy" * all(map(files.hides, changed))
                self._attempt.notice(
                    f"{folder.key}: {listed(changed)} changed by step {step}; {reader} that reads its files at each "
                    f"call now sees the change{later}"
                )
