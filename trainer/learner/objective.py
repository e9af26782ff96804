"""Applies an algorithm's loss to a micro-batch, and gives the learning rate of each step."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from trainer.algorithms.losses import Loss, LossInputs
from trainer.batch.packed import PackedBatch, TokenStats
from trainer.config import Train


def micro_batch_loss(
    stats: TokenStats, batch: PackedBatch, loss: Loss, in_table: Collection[str] = ()
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return a micro-batch's share of the update's loss, and its sums for the metrics.

    `batch.weights` holds the denominators, which are counted over all ranks. `in_table` names the loss's metrics that
    have a row in the table of metrics.
    """
    if not batch.sample_ids:  # padding, which only keeps this rank in step with the others
        return (stats.logprobs * batch.weights).sum(), {}
    # In a step's first update the weights are still the old ones, so no separate pass has computed that column.
    old = batch.columns.get("old_logprobs", stats.logprobs.detach())
    per_token, reported = loss(
        LossInputs(
            stats.logprobs,
            old,
            batch.advantages,
            stats.entropy,
            stats.top_k_logprobs,
            batch.columns,
            batch.response_lengths,
        )
    )
    value = (per_token * batch.weights).sum()
    measured = {name: values for name, values in reported.items() if name in in_table}
    for name, values in reported.items():
        if name not in in_table:
            name = name.removeprefix("loss/")  # with that prefix, a metric never counts as one of the table
            measured |= {f"loss/{name}": values, f"loss_entries/{name}": torch.tensor(values.numel(), device="cpu")}
    measured |= {"entropy": stats.entropy, "loss": value}
    if "rollout_logprobs" in batch.columns:
        measured["prob_error"] = (old - batch.columns["rollout_logprobs"]).abs().exp()
    if "lags" in batch.columns:  # the engines can only be compared under equal weights
        fresh = batch.columns["lags"] == 0
        measured |= {"checked_error": measured["prob_error"].where(fresh, 0), "checked_tokens": fresh}
    return value, {name: values.detach().double().sum() for name, values in measured.items()}


def learning_rate(train: Train, step: int) -> float:
    """Return the rate of all updates of `step`, which counts from 1. A decay would end one step after the last."""
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    elapsed = (step - train.warmup_steps - 1) / (train.steps - train.warmup_steps)
    factor = {"constant": 1.0, "linear": 1 - elapsed, "cosine": (1 + math.cos(math.pi * elapsed)) / 2}
    return train.min_lr + (train.lr - train.min_lr) * factor[train.schedule]
