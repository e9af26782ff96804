"""Figures that follow from a step's metrics and the run's settings, also for the runs of earlier releases."""

from collections.abc import Container, Mapping

from trainer.config import Config


def responses(config: Config, row: Mapping[str, float]) -> float:
    """Return the number of responses in a step's batch."""
    per_prompt = config.algorithm.samples_per_prompt if config.generates else 1
    return per_prompt * (row.get("train/prompts") or config.algorithm.prompts_per_step)


def response_length(config: Config, row: Mapping[str, float]) -> float | None:
    """Return the mean number of tokens in a step's responses, or None for a step that only evaluates."""
    if "train/response_length" in row:
        return row["train/response_length"]
    return row["train/response_tokens"] / responses(config, row) if "train/response_tokens" in row else None


def knows_correct(config: Config, metrics: Container[str]) -> bool:
    """Return whether a run with these metrics can tell right answers from wrong ones.

    If it cannot, `eval/accuracy` and the counts of all-right and all-wrong prompts only mean a reward above 0.
    """
    sources = config.data.model_dump()["train"]
    for source in sources if isinstance(sources, list) else [sources]:
        if isinstance(source, dict) and (source.get("reward") or source.get("environment") or source.get("tools")):
            return False
    if "train/reward/acc" in metrics or "eval/reward/acc" in metrics:
        return True
    wrong = config.reward_kwargs.get("wrong", 0)
    return config.reward == "math" and not config.multi_turn and isinstance(wrong, int | float) and wrong <= 0
