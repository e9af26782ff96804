"""A step's figures, from its sums."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trainer.batch.state import Underway
from trainer.config import AlgorithmConfig, Config
from trainer.rewards import Score

PHASES = ("read", "handover", "generate", "handback", "score", "teach", "train", "check", "wait", "evaluate", "save")


class Answer(NamedTuple):
    source: str
    row: int
    length: int
    truncated: bool
    score: Score | None


def of_training(config: Config, step: Underway, lr: float) -> dict[str, float]:
    algorithm, sums = config.algorithm, step.sums
    means = {
        "entropy": True,
        "prob_error": config.generates,
        "clipped_share": algorithm.rewarded,
        "kl": algorithm.kl_coef,
        "capped_share": algorithm.importance_cap,
    }
    counts = ["skipped_updates", "response_tokens", "prompt_tokens", "skipped_prompts"]
    figures = {name: sums[name] / sums["response_tokens"] for name, measured in means.items() if measured} | {
        "loss": sums["loss"] / step.updates,
        "lr": lr,
        "grad_norm": sums["grad_norm"] / max(step.updates - sums["skipped_updates"], 1),
    }
    if config.generators:
        figures["lag_error"] = figures["prob_error"]
        if step.ahead:
            figures["prob_error"] = sums["checked_error"] / sums["checked_tokens"]
    if config.generates:
        figures["truncated_share"] = sums["truncated"] / sums["samples"]
    if algorithm.rewarded:
        counts += ["reward_faults", "all_right_prompts", "all_wrong_prompts"]
        figures |= {"reward": (sums["reward"] + sums["fine_reward"]) / sums["scored"]}
        figures |= {"zero_advantage_share": sums["zero_advantage"] / sums["samples"]}
        details = [name.removeprefix("sum/") for name in sums if name.startswith("sum/")]
        figures |= {f"reward/{name}": sums[f"sum/{name}"] / sums[f"count/{name}"] for name in details}
    if algorithm.overlong_penalty:
        figures["overlong_penalty"] = sums["overlong_penalty"] / sums["scored"]
    if algorithm.dynamic_sampling:
        counts += ["discarded_prompts", "generated_tokens"]
        figures |= {"rounds": step.rounds, "prompts": step.prompts}
    return {f"train/{name}": value for name, value in (figures | {name: int(sums[name]) for name in counts}).items()}


def of_evaluation(answers: Sequence[Answer], count: int) -> dict[str, float]:
    """Over all answers, and over each source's."""
    sources: dict[str, list[Answer]] = defaultdict(list)
    for answer in answers:
        sources[f"eval/{answer.source}"].append(answer)
    every = {"eval": answers} | sources
    return {f"{prefix}/{name}": value for prefix, some in every.items() for name, value in _of(some, count).items()}


def _of(answers: Sequence[Answer], count: int) -> dict[str, float]:
    """An answer whose reward failed is not right, and is in neither the mean reward nor the wrong ones' length."""
    scored = [(answer, answer.score) for answer in answers if answer.score]
    right = [answer for answer, score in scored if score.right]
    lengths = [answer.length for answer in answers]
    means: dict[str, list[float]] = {
        "reward": [score.reward for _, score in scored],
        "response_length": list(lengths),
        "response_length_right": [answer.length for answer in right],
        "response_length_wrong": [answer.length for answer, score in scored if not score.right],
        "truncated_share": [answer.truncated for answer in answers],
    }
    for name, value in (item for _, score in scored for item in score.numbers.items()):
        means.setdefault(f"reward/{name}", []).append(value)
    return {name: statistics.fmean(values) for name, values in means.items() if values} | {
        "accuracy": len(right) / len(answers),
        f"mean@{count}": len(right) / len(answers),
        f"pass@{count}": len({answer.row for answer in right}) / len({answer.row for answer in answers}),
        "response_length_min": min(lengths),
        "response_length_max": max(lengths),
        "response_length_std": statistics.pstdev(lengths),
        "reward_faults": len(answers) - len(scored),
    }


def of_held_out_loss(sources: Mapping[str, Mapping[str, float]], algorithm: AlgorithmConfig) -> dict[str, float]:
    unit = "counted_samples" if algorithm.average == "sequence" else "counted_tokens"
    overall = statistics.fmean(*zip(*((sums["loss"], sums[unit]) for sums in sources.values()), strict=True))
    return {"eval/loss": overall} | {f"eval/{source}/loss": sums["loss"] for source, sums in sources.items()}


def names(config: Config) -> set[str]:
    """What a run can report, but for each source's figures and those of a reward's dict, which only the job knows."""
    found = set()
    if config.evaluates and config.generates:
        answers = [Answer("", 0, 1, False, Score(reward)) for reward in (0, 1)]
        found |= {f"eval/{name}" for name in _of(answers, config.eval.samples_per_prompt)}
    if config.evaluates:
        found |= {"eval/skipped_prompts"} | (set() if config.generates else {"eval/loss"})
    if not config.eval.only:
        step, times = Underway(updates=1), of_time(dict.fromkeys(PHASES, 1.0) | {"evaluate": 0.0}, 1)
        step.sums = defaultdict(lambda: 1.0)
        found |= {*of_training(config, step, 0), *times, *of_speed(step, times, 1, 1, 1)}
        found |= {"time/peak_gib", "time/total_gpu_seconds", "time/unix"}
    return found


def of_time(seconds: dict[str, float], ranks: int) -> dict[str, float]:
    total = sum(seconds.values())
    return {f"time/{name}": value for name, value in (seconds | {"step": total, "gpu_seconds": total * ranks}).items()}


def of_speed(
    step: Underway, times: Mapping[str, float], ranks: int, trainers: int, flops_per_second: float
) -> dict[str, float]:
    """Evaluation's seconds are left out, as its work is."""
    sums, seconds = step.sums, ranks * (times["time/step"] - times.get("time/evaluate", 0))
    return {
        "time/tokens_per_second_per_gpu": (sums["prompt_tokens"] + sums["response_tokens"]) / seconds,
        "time/mfu": (sums["flops"] + sums.get("generated_flops", 0)) / (seconds * flops_per_second),
        "time/train_mfu": sums["flops"] / (trainers * times["time/train"] * flops_per_second),
    }
