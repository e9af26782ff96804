"""Checks that a built-in reward can be earned on every row."""

from launcher.config.settings import Training
from trainer import rewards
from trainer.core.errors import UserError
from trainer.data import Dataset, Split


def check(settings: Training, split: Split, dataset: Dataset) -> None:
    """Refuse rows without a ground truth, if a built-in reward scores this split."""
    scored = settings.algorithm.rewarded if split == "train" else settings.scores
    if scored and settings.reward in rewards.BUILT_IN and dataset.first_without_answer:
        raise UserError(
            f"reward={settings.reward}: needs a ground truth, but {dataset.first_without_answer} has none; "
            "add an `answer` column, set data.answer_column, or give a reward of your own"
        )
