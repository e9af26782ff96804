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


def sources_set(config: Config, *keys: str) -> bool:
    """Return whether a source of a mixture has its own value for one of these keys."""
    splits = config.data.model_dump(include={"train", "eval"}).values()
    sources = [each for split in splits for each in (split if isinstance(split, list) else [split])]
    return any(isinstance(each, dict) and each.get(key) for each in sources for key in keys)


def knows_correct(config: Config, metrics: Container[str]) -> bool:
    """Return whether a run with these metrics can tell right answers from wrong ones.

    If it cannot, `eval/accuracy` and the counts of all-right and all-wrong prompts only mean a reward above 0.
    """
    if sources_set(config, "reward", "reward_kwargs", "environment", "tools", "agent"):
        return False
    if len({view.reward for view in config.views}) > 1:  # a generator brings its own
        return False
    if "train/reward/acc" in metrics or "eval/reward/acc" in metrics:
        return True
    wrong = config.reward_kwargs.get("wrong", 0)
    return config.reward == "math" and not config.multi_turn and isinstance(wrong, int | float) and wrong <= 0


def no_signal(config: Config, rounds: int, sums: Mapping[str, float]) -> str:
    """Explain from a step's sums why dynamic sampling has kept no group in its rounds."""
    right, wrong = ("were all right", "all wrong")
    if not knows_correct(config, ["train/reward/acc"] * ("sum/acc" in sums)):
        right, wrong = "had only rewards above 0", "had none"
    remedy = "check the reward, or fork it with other data"
    if (cut_off := sums.get("cut_off_responses", 0) / max(sums["scored"] + sums["reward_faults"], 1)) >= 0.5:
        remedy += (
            f", or with more than rollout.max_new_tokens={config.rollout.max_new_tokens}, because {cut_off:.0%} of the "
            "responses were cut off"
        )
    return (
        f"algorithm.dynamic_sampling: in {rounds} rounds no prompt's responses differed in reward; of "
        f"{sums['discarded_prompts']:.0f} prompts, {sums['all_right_prompts']:.0f} {right} and "
        f"{sums['all_wrong_prompts']:.0f} {wrong}. The run is saved; {remedy}"
    )
