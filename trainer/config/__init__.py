"""The typed settings of a training run."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)
from pydantic import model_validator as validator

from trainer.config import unused
from trainer.config.algorithm import AlgorithmConfig, Teacher
from trainer.config.data import BUILTIN, Data
from trainer.config.engines import Lora, Model, Rollout, Train
from trainer.config.types import Arguments, Text, listed, only
from trainer.core.errors import UserError
from trainer.core.schema import Section, flatten

__all__ = ["BUILTIN", "AlgorithmConfig", "Base", "Config", "Data", "Lora", "Model", "Rollout", "Text", "Train", "only"]

FORMAT = 1

# Settings that decide how the work is laid out, watched and stored, but not what is learned.
OPERATIONAL = (
    "version",
    "name",
    "runs_dir",
    "from",
    "algorithm.max_rounds",
    "checkpoint.",
    "data.eval",
    "eval.",
    "log.",
    "scoring.",
    "watchdog.",
    "rollout.bucket_mib",
    "rollout.ep",
    "rollout.gpu_memory_utilization",
    "rollout.merge_lora",
    "rollout.tp",
    "rollout.vllm.",
    "train.cp",
    "train.dispatcher",
    "train.ep",
    "train.first_stage_layers",
    "train.last_stage_layers",
    "train.logprob_batch_tokens",
    "train.max_prob_error",
    "train.megatron.",
    "train.micro_batch_tokens",
    "train.optimizer_on_host",
    "train.pp",
    "train.recompute",
    "train.sequence_parallel",
    "train.tp",
)


def _folder_name(name: str) -> str:
    if not name.isprintable() or "/" in name or name[0] in ".-" or len(name.encode()) > 200:
        raise ValueError("names a folder, so keep it to 200 printable bytes with no `/` and no leading `.` or `-`")
    return name


class Scoring(Section):
    workers: PositiveInt | None = Field(None, description="Reward processes a rank. Default: its CPUs, at most 8.")
    timeout_seconds: PositiveFloat = Field(60, description="A slower reward call is killed and counted as a fault.")


class Checkpoint(Section):
    every_steps: NonNegativeInt = Field(10, description="0 turns it off. The last step is always saved.")
    every_minutes: NonNegativeFloat = Field(30, description="Since the last save, even within a step; 0 turns it off.")
    keep: PositiveInt = Field(2, description="How many stay, counted over all attempts.")
    keep_best: NonNegativeInt = Field(0, description="Also save each evaluated step, and keep so many of the best.")
    best_metric: Text | None = Field(
        None, description="Highest is best, but for a loss. Default: `eval/reward`; for `sft`, `eval/loss`."
    )


class Eval(Section):
    every_steps: NonNegativeInt = Field(10, description="Also before the first step and after the last; 0 for never.")
    samples_per_prompt: PositiveInt = Field(1, description="Answers to each held-out prompt.")
    temperature: NonNegativeFloat | None = Field(
        None, description="Default: 0 for one sample a prompt, else `rollout.temperature`."
    )
    top_p: float = Field(1.0, gt=0, le=1, description="Sample from the likeliest tokens that add up to this.")
    top_k: PositiveInt | None = Field(None, description="Sample from so many of the likeliest tokens.")
    max_new_tokens: PositiveInt | None = Field(None, description="Default: `rollout.max_new_tokens`.")
    only: bool = Field(False, description="Evaluate once, and do not train. The `eval` command sets it.")


class Log(Section):
    samples: NonNegativeInt = Field(16, description="Answers kept in `samples/` for each step and evaluation.")
    profile_steps: Annotated[list[PositiveInt], BeforeValidator(listed)] = Field(
        [], description="Steps of which rank 0 writes a torch profile to `profiles/`."
    )


class Watchdog(Section):
    minutes: PositiveFloat = Field(20, description="An attempt in which no rank advances for this long is ended.")
    startup_minutes: PositiveFloat = Field(60, description="The same, while the model is fetched, loaded and compiled.")


class Base(Section):
    """What every run has, whether it trains or runs a command."""

    version: Annotated[int, only(FORMAT, "this file was written for another release of slurm-rl")] = Field(
        FORMAT, description="The format of this file."
    )
    name: Annotated[Text, AfterValidator(_folder_name)] = Field(
        "run", description="The run's folder and job name. Default: the recipe's name and the time."
    )
    runs_dir: Text = Field("runs", description="Where run directories go. Every node must see it.")

    @property
    def run_dir(self) -> Path:
        return Path(self.runs_dir) / self.name


class Config(Base):
    seed: NonNegativeInt = Field(0, description="Decides data order and every sample.")
    fork: str | None = Field(None, alias="from", description="`RUN@STEP`: start from another run's checkpoint.")
    model: Model
    data: Data
    reward: Text = Field("math", description="`math`, `math_format`, or `FILE.py:function`.")
    reward_kwargs: Arguments = Field({}, description="Further keyword arguments of the reward.")
    scoring: Scoring = Field(default_factory=Scoring)
    algorithm: AlgorithmConfig = Field(default_factory=AlgorithmConfig)
    teacher: Teacher = Field(default_factory=Teacher)
    rollout: Rollout = Field(default_factory=Rollout)
    train: Train = Field(default_factory=Train)
    lora: Lora = Field(default_factory=Lora)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    eval: Eval = Field(default_factory=Eval)
    log: Log = Field(default_factory=Log)
    watchdog: Watchdog = Field(default_factory=Watchdog)

    @validator(mode="before")
    @classmethod
    def _corrected_for_lag(cls, values: Any) -> Any:
        rollout, algorithm = values.get("rollout"), values.get("algorithm") or {}
        ahead = isinstance(rollout, dict) and str(rollout.get("gpus", 0)) != "0" and isinstance(algorithm, dict)
        if ahead and algorithm.get("importance_cap") is None and algorithm.get("name") in (None, "grpo", "dapo"):
            return values | {"algorithm": algorithm | {"importance_cap": 2.0}}
        return values

    @validator(mode="after")
    def _consistent(self) -> Self:
        algorithm, evaluation = self.algorithm, self.eval
        if algorithm.updates_per_step > algorithm.samples_per_step:
            raise ValueError(
                f"algorithm.updates_per_step={algorithm.updates_per_step}: a step has only "
                f"{algorithm.samples_per_step} samples; use fewer updates or more prompts"
            )
        if evaluation.temperature == 0 and evaluation.samples_per_prompt > 1:
            raise ValueError(
                f"eval.samples_per_prompt={evaluation.samples_per_prompt}: at eval.temperature=0 they would all be "
                "the same; raise the temperature or take one sample"
            )
        if evaluation.only and not self.data.held_out:
            raise ValueError("data.eval: is required to evaluate; add data.eval=FILE")
        if algorithm.rewarded and algorithm.samples_per_prompt < 2:
            raise ValueError(f"algorithm.samples_per_prompt=1: {algorithm.name} compares answers; take at least 2")
        if algorithm.name == "distillation" and not self.teacher.path:
            raise ValueError("teacher.path: is required for algorithm.name=distillation; add teacher.path=MODEL")
        if (algorithm.overlong_tokens or 0) > self.rollout.max_new_tokens:
            raise ValueError(
                f"algorithm.overlong_tokens={algorithm.overlong_tokens}: is above rollout.max_new_tokens="
                f"{self.rollout.max_new_tokens}; lower it"
            )
        if max(self.log.profile_steps, default=0) > self.train.steps:
            raise ValueError(
                f"log.profile_steps={self.log.profile_steps}: the run has {self.train.steps} steps; lower it"
            )
        if algorithm.round_prompts * algorithm.max_rounds < algorithm.prompts_per_step:
            raise ValueError(
                f"algorithm.prompts_per_round={algorithm.round_prompts}: algorithm.max_rounds={algorithm.max_rounds} "
                f"of them cannot fill a step of {algorithm.prompts_per_step} prompts; raise either"
            )
        if self.rollout.ep not in (1, self.rollout.tp):
            raise ValueError(
                f"rollout.ep={self.rollout.ep}: vLLM deals experts out over its tensor-parallel ranks; "
                f"make it 1 or equal to rollout.tp={self.rollout.tp}"
            )
        if self.rollout.tp > 1 and self.rollout.vllm.get("enable_return_routed_experts"):
            raise ValueError(
                "rollout.vllm.enable_return_routed_experts=true: vLLM keeps the routes on a replica's first rank "
                f"only, and stops on the others with rollout.tp={self.rollout.tp}; drop it"
            )
        unused.check(self)
        return self

    @property
    def evaluates(self) -> bool:
        return self.data.held_out is not None and (self.eval.every_steps > 0 or self.eval.only)

    @property
    def generates(self) -> bool:
        """If not, the rows are whole conversations."""
        return self.algorithm.name != "sft" or self.eval.only

    @property
    def generators(self) -> int:
        """The ranks that only generate, beside others that train."""
        return 0 if self.eval.only else self.rollout.gpus

    def training_ranks(self, ranks: int) -> int:
        if self.generators >= ranks:
            raise UserError(f"rollout.gpus={self.generators}: leaves none of the {ranks} rank(s) to train; raise gpus")
        return ranks - self.generators

    @property
    def scores(self) -> bool:
        return self.algorithm.rewarded or (self.generates and self.evaluates)

    @property
    def eval_temperature(self) -> float:
        if self.eval.temperature is not None:
            return self.eval.temperature
        return self.rollout.temperature if self.eval.samples_per_prompt > 1 else 0.0

    def new_tokens(self, split: str) -> int:
        return (split == "eval" and self.eval.max_new_tokens) or self.rollout.max_new_tokens

    def max_prompt_length(self, positions: int, split: str) -> int:
        """The longest row that is used, for a model with so many positions."""
        positions = self.model.max_positions or positions
        if not self.generates:
            return min(self.data.max_tokens, positions)
        if (new := self.new_tokens(split)) >= positions:
            key = "eval" if split == "eval" and self.eval.max_new_tokens else "rollout"
            raise UserError(
                f"{key}.max_new_tokens={new}: the model has only {positions} positions, for prompt and answer "
                "together; lower it, or raise model.max_positions"
            )
        return min(self.data.max_prompt_tokens, positions - new)

    def longest(self, positions: int) -> int:
        """The most tokens that a prompt and its answer can have."""
        splits = ["train"] * (not self.eval.only) + ["eval"] * self.evaluates
        return max(
            self.max_prompt_length(positions, split) + self.new_tokens(split) * self.generates for split in splits
        )

    @property
    def best_metric(self) -> str:
        return self.checkpoint.best_metric or ("eval/reward" if self.generates else "eval/loss")

    @property
    def teacher_model(self) -> Model | None:
        wanted = self.teacher.path and not self.eval.only
        return Model(path=self.teacher.path, revision=self.teacher.revision) if wanted and self.teacher.path else None

    def identity(self) -> dict[str, Any]:
        """The settings on which trained steps depend. A checkpoint is continued only under the same ones."""
        flat = flatten(self.model_dump(mode="json", include=set(Config.model_fields)))
        flat["rollout.gpus"] = "some" if self.rollout.gpus else 0
        # The content of the data counts, not its path; a constant rate does not depend on the number of steps.
        free = {"data.train"} | ({"train.steps"} if self.train.schedule == "constant" else set())
        return {key: value for key, value in flat.items() if key not in free and not operational(key)}


def operational(key: str) -> bool:
    return any(key.startswith(entry) if entry.endswith(".") else key == entry for entry in OPERATIONAL)
