"""The settings of the algorithm and of the teacher for distillation."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from trainer.config.types import Arguments, Text, as_list
from trainer.core.schema import Section

LOSSES = ("ppo", "gspo", "cispo", "sapo", "dppo")
USER_FUNCTION = re.compile(r".+\.py:[^\W\d]\w*", re.DOTALL)
# The defaults that each value of `algorithm.name` overrides, and those that each value of `algorithm.loss` overrides.
PRESETS: dict[str, dict[str, Any]] = {
    "dapo": {"clip_high": 0.28, "dual_clip": 10.0, "dynamic_sampling": True, "overlong_penalty": 1.0},
    "sft": {"samples_per_prompt": 1},
    "distillation": {"samples_per_prompt": 1},
}
LOSS_PRESETS: dict[str, dict[str, Any]] = {
    "gspo": {"average": "sequence", "clip": 3e-4, "clip_high": 4e-4},
    "sapo": {"average": "sequence"},
}


def preset(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults that follow from `name` and `loss` in an `algorithm` section. DAPO's clips are for PPO."""
    loss = str(values.get("loss", "ppo")).lower()
    of_name = PRESETS.get(str(values.get("name")), {})
    return {key: value for key, value in of_name.items() if loss == "ppo" or "clip" not in key} | LOSS_PRESETS.get(
        loss, {}
    )


def _loss(value: str) -> str:
    if value.lower() in LOSSES:
        return value.lower()
    if not USER_FUNCTION.fullmatch(value):
        raise ValueError(f"is not a loss; give {', '.join(LOSSES)}, or FILE.py:function")
    return value


def _advantage(value: str) -> str:
    if not USER_FUNCTION.fullmatch(value):
        raise ValueError(
            "does not name a function; give FILE.py:function, or choose a built-in rule with algorithm.baseline and "
            "algorithm.divide_by_std"
        )
    return value


def _pair(value: Any) -> Any:
    if not isinstance(pair := as_list(value), list | tuple) or len(pair) != 2:
        raise ValueError("must be a lower and an upper bound, such as [0.5, 2]")
    return pair


def _around_one(bounds: tuple[float, float]) -> tuple[float, float]:
    if not 0 <= bounds[0] < 1 < bounds[1]:
        raise ValueError("would mask tokens on which the engines agree; give one bound in [0, 1) and then one above 1")
    return bounds


Bounds = Annotated[tuple[float, float], BeforeValidator(_pair), AfterValidator(_around_one)]


class AlgorithmConfig(Section):
    """`algorithm.*`: the batch, the advantages and the loss."""

    name: Literal["grpo", "dapo", "sft", "distillation"] = Field(
        "grpo",
        description="`grpo`, `dapo` (GRPO with DAPO's defaults), `sft` (supervised fine-tuning) or `distillation` "
        "(on-policy, from `teacher.path`).",
    )
    prompts_per_step: PositiveInt = Field(
        64, description="Prompts per step over all ranks, or conversations for `sft`."
    )
    samples_per_prompt: PositiveInt = Field(
        8,
        description="Responses sampled per prompt: the group size. The default is 1 for `distillation`.",
    )
    updates_per_step: PositiveInt = Field(
        1,
        description="Optimizer updates per step. The step's batch is split into this many minibatches, so 1 means one "
        "update on the whole batch.",
    )
    loss: Annotated[str, AfterValidator(_loss)] = Field(
        "ppo",
        description="The [policy loss](losses.md): `ppo` (the clipped objective of PPO, GRPO and DAPO), `gspo`, "
        "`cispo`, `sapo`, `dppo`, or your own as `FILE.py:function`.",
    )
    loss_kwargs: Arguments = Field({}, description="Extra keyword arguments for your own loss.")
    keep_reference: bool = Field(
        False, description="Give your own loss the base model's `reference_logprobs`, even without a KL penalty."
    )
    average: Literal["token", "sequence", "constant"] = Field(
        "token",
        description="How the loss is averaged. `token` gives every token the same weight. `sequence` averages within "
        "each response first, and is the default for `gspo` and `sapo`. `constant` divides each response's sum by the "
        "length limit, as in Dr. GRPO.",
    )
    advantage: Annotated[str, AfterValidator(_advantage)] | None = Field(
        None,
        description="Your own [advantage function](losses.md#your-own-advantage-function), as `FILE.py:function`. "
        "Default: the rule that `algorithm.baseline` and `algorithm.divide_by_std` describe.",
    )
    advantage_kwargs: Arguments = Field({}, description="Extra keyword arguments for your own advantage function.")
    baseline: Literal["mean", "leave_one_out"] = Field(
        "mean",
        description="What is subtracted from a reward to give its advantage: `mean` (the mean of its group, as in "
        "GRPO) or `leave_one_out` (the mean of the group's other responses, as in RLOO).",
    )
    divide_by_std: bool = Field(
        True,
        description="Divide advantages by the standard deviation of the group's rewards. Dr. GRPO and RLOO do not.",
    )
    clip: float = Field(
        0.2,
        gt=0,
        lt=1,
        description="The lower PPO clip: the probability ratio is clipped at 1 minus this. The default is "
        "0.0003 for `gspo`.",
    )
    clip_high: float | None = Field(
        None,
        gt=0,
        description="The upper PPO clip: the ratio is clipped at 1 plus this. Default: `algorithm.clip`, but 0.28 for "
        "`dapo` and 0.0004 for `gspo`.",
    )
    dual_clip: float | None = Field(
        None,
        gt=1,
        description="Dual-clip PPO: the upper limit on the ratio when the advantage is negative. Default: no limit, or "
        "10 for `dapo`.",
    )
    cispo_cap: float = Field(5.0, gt=1, description="For `cispo`: the upper limit on the probability ratio itself.")
    sapo_tau_pos: PositiveFloat = Field(1.0, description="For `sapo`: the gate's temperature for positive advantages.")
    sapo_tau_neg: PositiveFloat = Field(1.05, description="For `sapo`: the gate's temperature for negative advantages.")
    dppo_threshold: float = Field(
        0.2,
        gt=0,
        lt=1,
        description="For `dppo`: a token is dropped once its probability has moved by more than this in the direction "
        "of its advantage.",
    )
    entropy_coef: float = Field(
        0.0, description="The weight of the entropy bonus, which is subtracted from the loss. A usual value is 0.001."
    )
    kl_coef: NonNegativeFloat = Field(
        0.0,
        description="The weight in the loss of the KL penalty (the k3 estimator) against the base model.",
    )
    importance_cap: float | None = Field(
        None,
        ge=1,
        description="Truncated importance sampling (TIS): weight each token by the ratio of the trainer's probability "
        "to vLLM's, capped at this value. Default: off, or 2 with `rollout.gpus` or `rollout.partial`.",
    )
    token_mask: Bounds | None = Field(
        None,
        description="Token-level masked importance sampling (IcePop): weight each token by the ratio of the trainer's "
        "probability to vLLM's, and by 0 if that is outside these two bounds, such as `[0.5, 2]`.",
    )
    sequence_mask: Bounds | None = Field(
        None,
        description="Sequence-level rejection sampling: give a response the weight 0 if its `algorithm.sequence_ratio` "
        "is outside these two bounds, such as `[0.99, 1.01]`.",
    )
    sequence_ratio: Literal["geometric", "product"] = Field(
        "geometric",
        description="How the tokens' ratios are combined for `algorithm.sequence_mask`: as their `geometric` mean, or "
        "as their `product`, which masks long responses more often.",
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
        "On by default for `dapo`.",
    )
    prompts_per_round: PositiveInt | None = Field(
        None,
        description="With dynamic sampling or `rollout.partial`, the prompts per round of generation. Default: "
        "`algorithm.prompts_per_step`, or twice that with `rollout.partial`.",
    )
    max_rounds: PositiveInt = Field(
        10,
        description="With dynamic sampling, the most rounds per step. After them, the step trains on the prompts that "
        "it has.",
    )

    @model_validator(mode="before")
    @classmethod
    def _preset(cls, values: Any) -> Any:
        return preset(values) | values if isinstance(values, dict) else values

    @property
    def rewarded(self) -> bool:
        """Whether the algorithm learns from rewards."""
        return self.name in ("grpo", "dapo")

    @property
    def custom_loss(self) -> bool:
        return self.loss not in LOSSES

    @property
    def needs_reference(self) -> bool:
        """Whether the base model's log-probs are computed for every sample."""
        return self.kl_coef > 0 or self.keep_reference

    @property
    def trains_entropy(self) -> bool:
        """Whether the loss may need the entropy's gradient, which makes the head's backward pass slower."""
        return bool(self.entropy_coef) or self.custom_loss

    @property
    def masks(self) -> bool:
        """Whether tokens or responses are masked where the engines disagree."""
        return bool(self.token_mask or self.sequence_mask)

    @property
    def corrects_mismatch(self) -> bool:
        return self.masks or bool(self.importance_cap)

    @property
    def samples_per_step(self) -> int:
        return self.prompts_per_step * self.samples_per_prompt

    @property
    def round_prompts(self) -> int:
        """The number of prompts in one round of generation, without partial rollouts."""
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
