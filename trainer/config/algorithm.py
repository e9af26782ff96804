"""What is learned from a batch."""

from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from trainer.config.types import Text
from trainer.core.schema import Section

# The defaults that a name changes.
PRESETS: dict[str, dict[str, Any]] = {
    "dapo": {"clip_high": 0.28, "dual_clip": 10.0, "dynamic_sampling": True, "overlong_penalty": 1.0},
    "sft": {"samples_per_prompt": 1},
    "distillation": {"samples_per_prompt": 1},
}


class AlgorithmConfig(Section):
    name: Literal["grpo", "dapo", "sft", "distillation"] = Field(
        "grpo", description="`grpo`, `dapo` (GRPO with other defaults), `sft` or `distillation`."
    )
    prompts_per_step: PositiveInt = Field(64, description="Prompts, or conversations, in one step over all ranks.")
    samples_per_prompt: PositiveInt = Field(8, description="Answers to each prompt. For `distillation`: 1.")
    updates_per_step: PositiveInt = Field(1, description="Optimizer updates that share out one step's batch.")
    average: Literal["token", "sequence"] = Field("token", description="Whether tokens or answers weigh the same.")
    baseline: Literal["mean", "leave_one_out"] = Field("mean", description="What a reward is compared with.")
    divide_by_std: bool = Field(True, description="Divide advantages by the group's standard deviation.")
    clip: float = Field(0.2, gt=0, lt=1, description="The probability ratio is clipped at 1 minus this.")
    clip_high: float | None = Field(None, gt=0, description="And at 1 plus this. Default: `clip`; for `dapo`, 0.28.")
    dual_clip: float | None = Field(
        None, gt=1, description="The most that the ratio counts under a negative advantage. For `dapo`: 10."
    )
    kl_coef: NonNegativeFloat = Field(0.0, description="Weight of the k3 KL penalty against the base model.")
    importance_cap: float | None = Field(
        None,
        ge=1,
        description="Weigh each token by the trainer's probability over vLLM's, up to this. With `rollout.gpus`: 2.",
    )
    mask_truncated: bool = Field(False, description="Leave answers that reach the length limit out of the loss.")
    overlong_penalty: NonNegativeFloat = Field(0.0, description="Taken off the longest answer's reward. For `dapo`: 1.")
    overlong_tokens: PositiveInt | None = Field(
        None, description="The penalty grows over so many last tokens. Default: a fifth of `rollout.max_new_tokens`."
    )
    dynamic_sampling: bool = Field(False, description="Replace prompts whose answers all score alike. On for `dapo`.")
    prompts_per_round: PositiveInt | None = Field(None, description="Tried at a time. Default: `prompts_per_step`.")
    max_rounds: PositiveInt = Field(10, description="After so many rounds, a step trains on what it has.")

    @model_validator(mode="before")
    @classmethod
    def _preset(cls, values: Any) -> Any:
        return PRESETS.get(str(values.get("name")), {}) | values if isinstance(values, dict) else values

    @property
    def rewarded(self) -> bool:
        return self.name in ("grpo", "dapo")

    @property
    def samples_per_step(self) -> int:
        return self.prompts_per_step * self.samples_per_prompt

    @property
    def round_prompts(self) -> int:
        return self.prompts_per_round or self.prompts_per_step


class Teacher(Section):
    path: Text | None = Field(None, description="For `distillation`: a hub id or a folder, with the same tokenizer.")
    revision: str | None = Field(None, description="The hub revision. Pinned to a commit at submission.")
    top_k: int = Field(64, ge=2, description="How many of its likeliest tokens are compared at each position.")
