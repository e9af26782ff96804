"""The table of all metrics: their names, how they are computed, and which runs report them.

The trainer computes a step's metrics from it, the launcher checks gates against it, and docs/metrics.md shows it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from trainer.config import Config
from trainer.records.samples import End


class Condition(NamedTuple):
    """Which runs report a metric, in words and as a test."""

    text: str
    holds: Callable[[Config], object]


TRAINING = Condition("", lambda config: True)
GENERATING = Condition("generation (not `sft`)", lambda config: config.generates)
REWARDED = Condition("`grpo`, `dapo`", lambda config: config.algorithm.rewarded)
CLIPPED = Condition(
    "The losses `ppo`, `gspo`, `cispo`, `dppo`",
    lambda config: config.algorithm.rewarded and config.algorithm.loss in ("ppo", "gspo", "cispo", "dppo"),
)
MASKED = Condition("`algorithm.token_mask`, `algorithm.sequence_mask`", lambda config: config.algorithm.masks)
REFERENCE = Condition(
    "`algorithm.kl_coef`, `algorithm.keep_reference`", lambda config: config.algorithm.needs_reference
)
CUT = Condition("`rollout.top_p`, `rollout.top_k`", lambda config: config.rollout.cuts_distribution)
SFT = Condition("`sft`", lambda config: not config.generates)
MULTI_TURN = Condition("`tools`, `environment`, `agent`", lambda config: config.multi_turn)
AGENT = Condition("`agent`", lambda config: config.has_agent)
DRAWN = {MULTI_TURN: "episodes", AGENT: "agent_episodes"}  # the sum that counts a step's samples of such sources
PARTIAL = Condition("`rollout.partial`", lambda config: config.rollout.partial)
LAGGING = Condition("`rollout.gpus`, `rollout.partial`", lambda config: config.generators or config.rollout.partial)


def _with(setting: str) -> Condition:
    return Condition(f"`algorithm.{setting}`", lambda config: getattr(config.algorithm, setting))


@dataclass(frozen=True)
class Metric:
    """A row of the table. A training metric is the step's sum named `total`, divided by the one named `per`."""

    name: str
    meaning: str
    when: Condition = TRAINING
    per: str | None = None
    total: str | None = None  # by default, the sum with the metric's own name


# What each denominator counts.
DENOMINATORS = {
    "scored": "scored responses, discarded ones included",
    "episodes": "episodes, discarded and failed ones included",
    "turns": "turns of the policy in those episodes",
    "samples": "samples of the batch",
    "agent_episodes": "agents' episodes",
    "later_calls": "calls after an episode's first",
    "compared_samples": "samples of the batch that have a reward, and another in their group to compare it with",
    "response_tokens": "trained tokens",
    "checked_tokens": "trained tokens that are not stale (of one sample in eight, if the batch was generated ahead)",
    "updates": "updates",
    "applied_updates": "updates that were not skipped",
}
TRAIN = (
    Metric("reward", "The reward, before any length penalty", REWARDED, "scored"),
    Metric(
        "reward_faults",
        "Responses on which the reward or the environment failed. A data source that has any also gets "
        "`train/SOURCE/reward_faults`",
        REWARDED,
    ),
    Metric("all_right_prompts", "Prompts whose responses were all correct", REWARDED),
    Metric("all_wrong_prompts", "Prompts whose responses were all incorrect", REWARDED),
    Metric("overlong_penalty", "The penalty for length", _with("overlong_penalty"), "scored"),
    Metric("zero_advantage_share", "Samples with advantage 0", REWARDED, "compared_samples", "zero_advantage"),
    Metric("truncated_share", "Responses or episodes that a limit on tokens ended", GENERATING, "samples", "truncated"),
    Metric("turns", "Turns of the policy", MULTI_TURN, "episodes"),
    Metric("tool_calls", "Tool calls, malformed ones included", MULTI_TURN, "episodes"),
    Metric("cut_off_turn_share", "Turns that reached a limit on tokens", MULTI_TURN, "turns", "cut_off_turns"),
    *(Metric(f"ended/{end}", f"Episodes whose end reason is `{end}`", MULTI_TURN, "episodes") for end in End),
    Metric("restarted_episodes", "Episodes that started again, because they could not be replayed", MULTI_TURN),
    Metric("branches", "Sequences that an episode of an agent is trained as", AGENT, "agent_episodes"),
    Metric(
        "prefix_break_share",
        "An agent's calls that began a new branch",
        AGENT,
        "later_calls",
        "prefix_breaks",
    ),
    Metric("rounds", "Rounds of generation", _with("dynamic_sampling")),
    Metric("prompts", "Prompts that were kept", _with("dynamic_sampling")),
    Metric("discarded_prompts", "Prompts that were not kept", _with("dynamic_sampling")),
    Metric(
        "generated_tokens",
        "Response tokens that were generated, including those of discarded prompts",
        _with("dynamic_sampling"),
    ),
    Metric(
        "decode_steps",
        "Steps of the slowest vLLM replica. For episodes, whose steps depend on timing, it is the fewest that would do",
        GENERATING,
    ),
    Metric(
        "stale_share", "Tokens that were sampled in an earlier step, under older weights", PARTIAL, "response_tokens"
    ),
    Metric("max_lag", "The age of the batch's oldest token, in steps", PARTIAL),
    Metric("carried_prompts", "Prompts that have been started, and are left for later steps", PARTIAL),
    Metric("loss", "The loss", per="updates"),
    Metric("grad_norm", "The gradient's norm before clipping", per="applied_updates"),
    Metric("lr", "The learning rate"),
    Metric("skipped_updates", "Updates that were skipped because their gradient was not finite"),
    Metric("entropy", "The policy's entropy in nats, at the sampling temperature", per="response_tokens"),
    Metric("kl", "The k3 estimate of the KL divergence from the base model", REFERENCE, "response_tokens"),
    Metric(
        "clipped_share", "Tokens whose policy gradient the clip removed, or `cispo` capped", CLIPPED, "response_tokens"
    ),
    Metric("capped_share", "Tokens whose importance weight was truncated", _with("importance_cap"), "response_tokens"),
    Metric("masked_share", "Tokens that a mask for the engines' mismatch gave the weight 0", MASKED, "response_tokens"),
    Metric("kept_tokens", "The number of tokens that were left to sample from", CUT, "response_tokens"),
    Metric(
        "prob_error",
        "exp(abs(vLLM's log-prob - the trainer's)) under the same weights. Ideally 1. Absent if all tokens are stale",
        GENERATING,
        "checked_tokens",
        "checked_error",
    ),
    Metric(
        "lag_error",
        "Like `train/prob_error`, but under the trainer's weights, also for tokens that older weights have sampled",
        LAGGING,
        "response_tokens",
        "prob_error",
    ),
    Metric("response_length", "Tokens that are trained on", per="samples", total="response_tokens"),
    Metric("response_tokens", "Tokens of the batch that are trained on"),
    Metric("prompt_tokens", "Tokens of the batch that are not trained on"),
    Metric("skipped_prompts", "Rows that were skipped because they are too long, or have a damaged image"),
)
# Each source of a mixture has these, as `train/NAME/...`.
SOURCE = (
    Metric("reward", "The source's reward. Absent if none of its responses was scored in the step", REWARDED, "scored"),
    Metric("prompts", "The source's prompts in the batch"),
    Metric("discarded_prompts", "The source's prompts that were not kept", _with("dynamic_sampling")),
    Metric("skipped_prompts", "The source's rows that were skipped"),
)
EVAL = (
    Metric("accuracy", "The share of responses that are correct", GENERATING),
    Metric("mean@K", "Equal to `eval/accuracy`. `K` is `eval.samples_per_prompt`", GENERATING),
    Metric("pass@K", "The share of rows with at least one correct response", GENERATING),
    Metric("reward", "The mean reward of the responses that could be scored", GENERATING),
    Metric(
        "reward_faults",
        "Responses on which the reward failed, which count as incorrect, and episodes whose environment failed, "
        "which are left out",
        GENERATING,
    ),
    Metric("response_length", "The mean number of sampled tokens in a response or an episode", GENERATING),
    Metric("response_length_min", "Tokens in the shortest response", GENERATING),
    Metric("response_length_max", "Tokens in the longest response", GENERATING),
    Metric("response_length_std", "The population standard deviation of the lengths", GENERATING),
    Metric("response_length_right", "The mean length of the correct responses. Absent if there is none", GENERATING),
    Metric(
        "response_length_wrong",
        "The mean length of the scored, incorrect responses. Absent if there is none",
        GENERATING,
    ),
    Metric("truncated_share", "The share of responses that reached the length limit", GENERATING),
    Metric("turns", "The mean number of the policy's turns in an episode", MULTI_TURN),
    Metric("loss", "The training loss on the held-out conversations", SFT),
    Metric("skipped_prompts", "Rows that were too long or have a damaged image. It is not given for each source"),
)
# A step has the key of a phase only if it went through that phase, so these have no conditions.
PHASES = {
    "read": "reading conversations for `sft`",
    "handover": "the weight sync, and loading a teacher onto the GPU",
    "generate": "generation. With `rollout.gpus` it is the generator ranks' time, and not a part of `time/step`",
    "handback": "loading the trainer back onto the GPU, or with `rollout.gpus` receiving the samples",
    "score": "waiting for rewards after generation. With `rollout.gpus` it is not a part of `time/step`",
    "teach": "the teacher's forward pass",
    "train": "the forward and backward passes and the optimizer",
    "check": "the pass that measures `train/prob_error` with `rollout.gpus`",
    "wait": "waiting for the generator ranks. If it is large, raise `rollout.gpus`, and if it is 0, try fewer",
    "evaluate": "the evaluation",
    "save": "saving. A save after a step counts towards the next step",
}
TIME = (
    *(Metric(name, f"Seconds that rank 0 spent on {meaning}") for name, meaning in PHASES.items()),
    Metric("step", "The sum of the phases"),
    Metric("gpu_seconds", "`time/step` times the number of ranks"),
    Metric("total_gpu_seconds", "`time/gpu_seconds` summed over all steps since the start or the fork"),
    Metric("tokens_per_second_per_gpu", "The batch's prompt and response tokens per GPU-second, without evaluation"),
    Metric(
        "train_mfu", "The trainer's FLOPs per second of `time/train`, as a share of its GPUs' dense bfloat16 rating"
    ),
    Metric("mfu", "Like `time/train_mfu`, but with generation, over all GPUs and the step without evaluation"),
    Metric("peak_gib", "The most GPU memory that a rank used in any phase. On a CPU it is the resident memory"),
    Metric("unix", "When the row was written"),
)


def of_loss(config: Config) -> list[str]:
    """Return the metrics of this run's loss that have a row in the table. Any other is `train/loss/NAME`."""
    names = ("kl", "clipped_share", "capped_share", "masked_share")
    return [row.name for row in TRAIN if row.name in names and row.when.holds(config)]


def of_training(config: Config, sums: Mapping[str, float], lr: float, **counts: int) -> dict[str, float]:
    """Return a step's `train/` metrics from its sums, and from the `counts` of its rounds, prompts and updates."""
    totals = {"checked_error": sums["prob_error"], "checked_tokens": sums["response_tokens"], **sums, **counts}
    totals.setdefault("decode_steps", 0)  # a batch from the checkpoint of an earlier release has no count
    totals["stale_share"] = totals["response_tokens"] - totals["checked_tokens"]
    totals["applied_updates"] = totals["updates"] - totals["skipped_updates"]
    totals["reward"] = sums.get("reward", 0) + sums.get("fine_reward", 0)
    uncompared = sums.get("uncompared_samples", 0)  # their advantage is 0 because of reward faults
    totals["zero_advantage"] -= uncompared
    totals["compared_samples"] = totals["samples"] - uncompared
    values = {"lr": lr}
    for metric in TRAIN:
        if config.is_mixture and metric.when in DRAWN and not totals.get(DRAWN[metric.when]):
            continue  # the step has drawn from no such source
        if metric.name not in values and metric.when.holds(config):
            total = totals[metric.total or metric.name]
            count = int(total) if total % 1 == 0 else total
            values[metric.name] = total / max(totals[metric.per], 1) if metric.per else count
    if config.rollout.partial and not sums.get("checked_tokens"):
        del values["prob_error"]
    for key, total in sums.items():
        kind, _, name = key.partition("/")
        if kind == "sum":  # another number in a reward's dict
            values[f"reward/{name}"] = total / sums[f"count/{name}"]
        elif kind == "faults":
            values[f"{name}/reward_faults"] = int(total)
        elif kind == "loss" and name:
            values[key] = total / max(sums[f"loss_entries/{name}"], 1)
    for entry in config.data.entries("train"):
        values |= {f"{entry.name}/{name}": value for name, value in _of_source(config, entry.name, sums).items()}
    return {f"train/{name}": value for name, value in values.items()}


def _of_source(config: Config, source: str, sums: Mapping[str, float]) -> dict[str, float]:
    def total(name: str) -> float:
        return sums.get(f"source/{source}/{name}", 0)

    counts = {metric.name: int(total(metric.name)) for metric in SOURCE if not metric.per and metric.when.holds(config)}
    return (
        {"reward": (total("reward") + total("fine_reward")) / total("scored"), **counts}
        if total("scored")
        else {**counts}
    )


def of_time(phase_seconds: Mapping[str, float], ranks: int) -> dict[str, float]:
    """Return the `time/` metrics of the phases and their sum."""
    total = sum(phase_seconds.values())
    values = {**phase_seconds, "step": total, "gpu_seconds": total * ranks}
    return {f"time/{name}": value for name, value in values.items()}


def of_speed(
    sums: Mapping[str, float], times: Mapping[str, float], ranks: int, trainers: int, flops_per_second: float
) -> dict[str, float]:
    """Return a step's throughput and MFU. Both the work and the seconds of an evaluation are left out."""
    seconds = ranks * (times["time/step"] - times.get("time/evaluate", 0))
    return {
        "time/tokens_per_second_per_gpu": (sums["prompt_tokens"] + sums["response_tokens"]) / seconds,
        "time/mfu": (sums["flops"] + sums.get("generated_flops", 0)) / (seconds * flops_per_second),
        "time/train_mfu": sums["flops"] / (trainers * times["time/train"] * flops_per_second),
    }


def names(config: Config) -> set[str]:
    """Return the metrics that a run can report, except those whose names come from its data, reward or loss."""
    tables: dict[str, tuple[Metric, ...]] = {"eval": EVAL * config.evaluates}
    if not config.eval.only:
        tables |= {"train": TRAIN, "time": TIME} | {
            f"train/{each.name}": SOURCE for each in config.data.entries("train")
        }
    return {
        f"{section}/{metric.name.replace('@K', f'@{config.eval.samples_per_prompt}')}"
        for section, table in tables.items()
        for metric in table
        if metric.when.holds(config)
    }
