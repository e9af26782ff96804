"""The settings of the algorithm and of the teacher for distillation."""

from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from trainer.config.types import Text
from trainer.core.schema import Section

# The defaults that each value of `algorithm.name` overrides.
PRESETS: dict[str, dict[str, Any]] = {
    "dapo": {"clip_high": 0.28, "dual_clip": 10.0, "dynamic_sampling": True, "overlong_penalty": 1.0},
    "sft": {"samples_per_prompt": 1},
    "distillation": {"samples_per_prompt": 1},
}


class AlgorithmConfig(Section):
    """`algorithm.*`: the batch, the advantages and the loss."""

    name: Literal["grpo", "dapo", "sft", "distillation"] = Field(
        "grpo",
        description="`grpo`, `dapo` (GRPO with DAPO's defaults), `sft` (supervised fine-tuning) or `distillation` "
        "(on-policy, from `teacher.path`).",
    )
    prompts_per_step: PositiveInt = Field(
        64, description="Prompts per step over all ranks, or conversations for `sft`. In verl: `train_batch_size`."
    )
    samples_per_prompt: PositiveInt = Field(
        8,
        description="Responses sampled per prompt: the group size. The default is 1 for `distillation`. In verl: "
        "`rollout.n`.",
    )
    updates_per_step: PositiveInt = Field(
        1,
        description="Optimizer updates per step. The step's batch is split into this many minibatches, so 1 means one "
        "update on the whole batch. In verl: `train_batch_size` divided by `ppo_mini_batch_size`.",
    )
    average: Literal["token", "sequence"] = Field(
        "token",
        description="How the loss is averaged. `token` gives every token the same weight. `sequence` averages within "
        "each response first, so every response has the same weight. In verl: `loss_agg_mode`.",
    )
    baseline: Literal["mean", "leave_one_out"] = Field(
        "mean",
        description="What is subtracted from a reward to give its advantage: `mean` (the mean of its group, as in "
        "GRPO) or `leave_one_out` (the mean of the group's other responses, as in RLOO).",
    )
    divide_by_std: bool = Field(
        True,
        description="Divide advantages by the standard deviation of the group's rewards. Dr. GRPO and RLOO do not. In "
        "verl: `norm_adv_by_std_in_grpo`.",
    )
    clip: float = Field(
        0.2,
        gt=0,
        lt=1,
        description="The lower PPO clip: the probability ratio is clipped at 1 minus this. In verl: `clip_ratio_low`.",
    )
    clip_high: float | None = Field(
        None,
        gt=0,
        description="The upper PPO clip: the ratio is clipped at 1 plus this. Default: `algorithm.clip`, or 0.28 for "
        "`dapo`. In verl: `clip_ratio_high`.",
    )
    dual_clip: float | None = Field(
        None,
        gt=1,
        description="Dual-clip PPO: the upper limit on the ratio when the advantage is negative. Default: no limit, or "
        "10 for `dapo`. In verl: `clip_ratio_c`.",
    )
    kl_coef: NonNegativeFloat = Field(
        0.0,
        description="The weight in the loss of the KL penalty (the k3 estimator) against the base model. In verl: "
        "`kl_loss_coef`.",
    )
    importance_cap: float | None = Field(
        None,
        ge=1,
        description="Truncated importance sampling (TIS): weight each token by the ratio of the trainer's probability "
        "to vLLM's, capped at this value. Default: off, or 2 with `rollout.gpus`.",
    )
    mask_truncated: bool = Field(
        False, description="Leave responses that reach the length limit out of the loss (DAPO's overlong filtering)."
    )
    overlong_penalty: NonNegativeFloat = Field(
        0.0,
        description="DAPO's soft length penalty: the amount subtracted from the reward of a response of the maximum "
        "length. The default is 1 for `dapo`.",
    )
    overlong_tokens: PositiveInt | None = Field(
        None,
        description="The length penalty grows linearly over this many tokens before the length limit. Default: a fifth "
        "of `rollout.max_new_tokens`.",
    )
    dynamic_sampling: bool = Field(
        False,
        description="Discard prompts whose responses all get the same reward, and sample new prompts to replace them. "
        "On by default for `dapo`. In verl: `filter_groups`.",
    )
    prompts_per_round: PositiveInt | None = Field(
        None,
        description="With dynamic sampling, the prompts per round of generation. Default: "
        "`algorithm.prompts_per_step`. In verl: `gen_batch_size`.",
    )
    max_rounds: PositiveInt = Field(
        10,
        description="With dynamic sampling, the most rounds per step. After them, the step trains on the prompts that "
        "it has.",
    )

    @model_validator(mode="before")
    @classmethod
    def _preset(cls, values: Any) -> Any:
        return PRESETS.get(str(values.get("name")), {}) | values if isinstance(values, dict) else values

    @property
    def rewarded(self) -> bool:
        """Whether the algorithm learns from rewards."""
        return self.name in ("grpo", "dapo")

    @property
    def clipped(self) -> bool:
        """Whether the loss is PPO's, which alone reads the clips, `kl_coef` and `importance_cap`."""
        return self.name in ("grpo", "dapo")

    @property
    def samples_per_step(self) -> int:
        return self.prompts_per_step * self.samples_per_prompt

    @property
    def round_prompts(self) -> int:
        """The number of prompts in one round of generation."""
        return self.prompts_per_round or self.prompts_per_step


class Teacher(Section):
    """`teacher.*`: the model that `distillation` learns from."""

    path: Text | None = Field(
        None,
        description="For `distillation`: the teacher's hub id or folder. It must have the same tokenizer as the model.",
    )
    revision: str | None = Field(
        None, description="The teacher's hub revision. It is pinned to a commit at submission."
    )
    top_k: int = Field(
        64,
        ge=2,
        description="The KL divergence is computed over this many of the teacher's most likely tokens at each "
        "position.",
    )
