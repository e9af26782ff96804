"""Checks the user's own loss and advantage function before the run is queued."""

from launcher.checks import reward_imports
from launcher.config.settings import Training
from trainer.records import algorithm_code


def check(settings: Training) -> None:
    if settings.eval.only:
        return
    algorithm_code.check(settings.algorithm)
    for target in algorithm_code.targets(settings.algorithm).values():
        assert target.file
        reward_imports.check(settings, target.file, target.setting)
