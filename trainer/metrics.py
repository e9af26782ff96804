"""A step's figures, from its sums."""

import statistics
from collections.abc import Sequence

from trainer.config import Config
from trainer.state import Underway

TOKEN_MEANS = ("prob_error", "entropy", "clipped_share")


def of_training(config: Config, step: Underway, advantages: Sequence[float], lr: float) -> dict[str, float]:
    assert step.rewards is not None
    sums, samples = step.sums, len(advantages)
    means = TOKEN_MEANS + (("kl",) if config.algorithm.kl_coef else ())
    figures = {name: sums[name] / sums["response_tokens"] for name in means} | {
        "reward": statistics.fmean(reward for reward in step.rewards if reward is not None),
        "reward_faults": step.rewards.count(None),
        "zero_advantage_share": advantages.count(0.0) / samples,
        "loss": sums["loss"] / step.updates,
        "lr": lr,
        "grad_norm": sums["grad_norm"] / max(step.updates - sums["skipped_updates"], 1),
        "skipped_updates": int(sums["skipped_updates"]),
        "response_tokens": int(sums["response_tokens"]),
        "prompt_tokens": int(sums["prompt_tokens"]),
        "truncated_share": sums["truncated"] / samples,
        "skipped_prompts": step.skipped_prompts,
    }
    return {f"train/{name}": value for name, value in figures.items()}


def of_evaluation(rewards: Sequence[float | None], tokens: float, truncated: float, skipped: int) -> dict[str, float]:
    scored = [reward for reward in rewards if reward is not None]
    return {
        "eval/reward": statistics.fmean(scored),
        "eval/accuracy": sum(reward > 0 for reward in scored) / len(rewards),
        "eval/reward_faults": len(rewards) - len(scored),
        "eval/response_length": tokens / len(rewards),
        "eval/truncated_share": truncated / len(rewards),
        "eval/skipped_prompts": skipped,
    }


def of_time(seconds: dict[str, float], ranks: int) -> dict[str, float]:
    total = sum(seconds.values())
    return {f"time/{name}": value for name, value in (seconds | {"step": total, "gpu_seconds": total * ranks}).items()}
