"""The learning-rate clock, which ticks once per rollout batch."""

import math

from trainer.config import Train


def learning_rate(train: Train, step: int) -> float:
    """The rate of every update of `step`, counted from 1. No step has rate 0: decay would reach it one step later."""
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    elapsed = (step - train.warmup_steps - 1) / (train.steps - train.warmup_steps)
    factor = {"constant": 1.0, "linear": 1 - elapsed, "cosine": (1 + math.cos(math.pi * elapsed)) / 2}
    return train.lr * factor[train.schedule]
