"""The typed settings of a training run."""

import math
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PrivateAttr, model_validator

from trainer.config import consistency, mixture, unused, verl
from trainer.config.algorithm import AlgorithmConfig, Teacher
from trainer.config.data import Data
from trainer.config.engines import SPREAD_TOKENS, Lora, Model, Rollout, Train
from trainer.config.entries import BUILTIN
from trainer.config.log import Log
from trainer.config.mixture import GYM_REWARD, NO_REWARD, Origin
from trainer.config.operation import Checkpoint, Eval, Scoring, Watchdog
from trainer.config.services import OPERATIONAL as OPERATIONAL_OF_SERVICES
from trainer.config.services import Services
from trainer.config.types import AgentSpec, Arguments, Text, as_list, only
from trainer.core.errors import UserError
from trainer.core.schema import Section, flatten, optional_section

__all__ = [
    "BUILTIN",
    "GYM_REWARD",
    "NO_REWARD",
    "AlgorithmConfig",
    "Base",
    "Config",
    "Data",
    "Lora",
    "Model",
    "Rollout",
    "Split",
    "Text",
    "Train",
    "only",
]

Split = Literal["train", "eval"]
FORMAT = 1
TRUE = ("1", "1.0", "on", "t", "true", "y", "yes")  # what pydantic reads as true
TEMPLATE_TOKENS = 64  # an allowance for what a chat template writes around an observation

# Settings that decide how the work is parallelised, monitored and stored, but not what is learned. They may change when
# a run is resumed. An entry that ends in a dot covers a whole section.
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
    "rollout.concurrent_episodes",
    "rollout.ep",
    "rollout.gpu_memory_utilization",
    "rollout.lock_step",
    "rollout.merge_lora",
    "rollout.spread_groups",
    "rollout.tp",
    "rollout.vllm.",
    "train.chunk_logits",
    "train.cp",
    "train.disable_kernels",
    "train.dispatcher",
    "train.ep",
    "train.first_stage_layers",
    "train.keep_gathered",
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
        raise ValueError("names a folder, so use at most 200 printable bytes, no `/`, and no leading `.` or `-`")
    return name


class Base(Section):
    """The settings that every run has, whether it trains or runs a command."""

    version: Annotated[int, only(FORMAT, "this file was written for another release of slurm-rl")] = Field(
        FORMAT, description="The version of the settings format."
    )
    name: Annotated[Text, AfterValidator(_folder_name)] = Field(
        "run", description="The name of the run's directory and of its job. Default: the recipe's name and the time."
    )
    runs_dir: Text = Field("runs", description="The folder that holds the run directories. Every node must see it.")

    @property
    def run_dir(self) -> Path:
        return Path(self.runs_dir) / self.name


class Config(Base):
    """All settings of a training run, checked for consistency."""

    seed: NonNegativeInt = Field(0, description="The seed that determines the data order and all sampling.")
    fork: str | None = Field(
        None, alias="from", description="`RUN@STEP`: start from a checkpoint of another run (a fork)."
    )
    model: Model
    data: Data
    reward: Text = Field(
        "math",
        description="The reward function: the built-in `math` or `math_format`, or your own as `FILE.py:function`, "
        "with the signature of verl's `compute_score`, for one response or for a whole group. With an environment "
        "or an agent, the default is `none`.",
    )
    reward_kwargs: Arguments = Field({}, description="Extra keyword arguments for the reward function.")
    reward_special_tokens: bool = Field(
        False,
        description="Keep every special token but the stop token in the response that the reward reads. Otherwise only "
        "tags such as `<think>` and `</think>` are kept.",
    )
    environment: Text | None = Field(
        None, description="`FILE.py:Class`: the environment, of which each episode gets an instance."
    )
    environment_kwargs: Arguments = Field({}, description="Keyword arguments for the environment's constructor.")
    tools: Annotated[list[Text], BeforeValidator(as_list)] = Field(
        [],
        description="The tools that the policy can call: functions or verl's tool classes as `FILE.py:NAME`, or verl's "
        "tool configuration as `FILE.yaml`.",
    )
    agent: AgentSpec = Field(
        None,
        description="`FILE.py:function`, or a command as `[PROGRAM, ARGUMENT, ...]`: an agent that talks to the policy "
        "as to OpenAI's API, and gives the episode's reward.",
    )
    services: Services = Field(
        {}, description="[Programs](services.md) that run beside the ranks, such as a judge, each under its name."
    )
    scoring: Scoring = optional_section(Scoring)
    algorithm: AlgorithmConfig = Field(default_factory=AlgorithmConfig)  # its validator applies a preset
    teacher: Teacher = optional_section(Teacher)
    rollout: Rollout = optional_section(Rollout)
    train: Train = optional_section(Train)
    lora: Lora = optional_section(Lora)
    checkpoint: Checkpoint = optional_section(Checkpoint)
    eval: Eval = optional_section(Eval)
    log: Log = optional_section(Log)
    watchdog: Watchdog = optional_section(Watchdog)
    _origin: Origin = PrivateAttr(default_factory=Origin)

    @model_validator(mode="before")
    @classmethod
    def _default_importance_cap(cls, values: Any) -> Any:
        """Turn on truncated importance sampling for one-step-off runs and partial rollouts, which are off-policy."""
        rollout, algorithm = values.get("rollout"), values.get("algorithm") or {}
        if not (isinstance(rollout, dict) and isinstance(algorithm, dict)):
            return values
        lagged = str(rollout.get("gpus", 0)) != "0" or str(rollout.get("partial")).lower() in TRUE
        if lagged and algorithm.get("importance_cap") is None and algorithm.get("name") in (None, "grpo", "dapo"):
            return values | {"algorithm": algorithm | {"importance_cap": 2.0}}
        return values

    @model_validator(mode="before")
    @classmethod
    def _default_reward(cls, values: Any) -> Any:
        has_task = values.get("environment") or values.get("agent")
        return values | {"reward": NO_REWARD} if has_task and not values.get("reward") else values

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        mixture.check(self)
        consistency.check(self)
        unused.check(self)
        return self

    @classmethod
    def translate(cls, key: str) -> str:
        return verl.remedy(key)

    def with_rows(self, rows: int) -> Self:
        """Return the settings with the `train.steps` that `train.epochs` takes, if the training data has `rows`."""
        if not self.train.epochs:
            return self
        steps = math.ceil(Fraction(str(self.train.epochs)) * rows / self.algorithm.prompts_per_step)
        config = self.model_copy(update={"train": self.train.model_copy(update={"steps": steps})})
        if problem := consistency.late_profile(config):
            raise UserError(problem)
        return config

    @property
    def origin(self) -> Origin:
        """The source that these settings are a view for."""
        return self._origin

    @property
    def is_mixture(self) -> bool:
        """Whether some source has a name, and so may have settings of its own."""
        return bool(self.data.entries("train") or self.data.entries("eval"))

    @property
    def splits(self) -> list[Split]:
        """The splits that the run reads. A view has only that of its source."""
        wanted: dict[Split, bool] = {"train": not self.eval.only, "eval": self.evaluates}
        return [split for split in wanted if wanted[split] and self.origin.split in ("", split)]

    def sources(self, split: str) -> list[Self]:
        """Return the settings as each source of a split has them."""
        return mixture.views(self, split) if self.is_mixture else [self]

    @property
    def views(self) -> list[Self]:
        """The settings as each source that the run reads has them. Without a mixture, all have the run's own."""
        return [view for split in self.splits for view in self.sources(split)] if self.is_mixture else [self]

    @property
    def evaluates(self) -> bool:
        """Whether the run evaluates on held-out data."""
        if self.origin.split:
            return self.origin.split == "eval"
        return self.data.held_out is not None and (self.eval.every_steps > 0 or self.eval.only)

    @property
    def generates(self) -> bool:
        """Whether the run generates responses with vLLM. If it does not, its rows are complete conversations."""
        return self.algorithm.name != "sft" or self.eval.only

    @property
    def round_prompts(self) -> int:
        """The number of prompts that a round of generation works on."""
        algorithm = self.algorithm
        return algorithm.prompts_per_round or algorithm.prompts_per_step * (2 if self.rollout.partial else 1)

    @property
    def generators(self) -> int:
        """The number of ranks that only generate rollouts. It is 0 when all ranks both generate and train."""
        return 0 if self.eval.only else self.rollout.gpus

    def training_ranks(self, ranks: int) -> int:
        """Return how many of the job's `ranks` train."""
        if self.generators >= ranks:
            raise UserError(
                f"rollout.gpus={self.generators}: leaves none of the {ranks} rank(s) to train; lower it, or raise gpus"
            )
        return ranks - self.generators

    @property
    def scores(self) -> bool:
        """Whether the run needs rewards, in training or in evaluation."""
        return self.algorithm.rewarded or (self.generates and self.evaluates)

    @property
    def calls_reward(self) -> bool:
        """Whether the run has a reward function to call. An environment's rewards may be all that it needs."""
        return any(view.scores and view.reward != NO_REWARD for view in self.views)

    @property
    def runs_task(self) -> bool:
        """Whether an environment or an agent gets each row and gives rewards, so that rows need no prompt or answer."""
        return bool(self.environment or self.agent)

    @property
    def has_agent(self) -> bool:
        return self.generates and any(view.agent for view in self.views)

    @property
    def multi_turn(self) -> bool:
        """Whether the policy plays episodes of several turns, with tools, an environment or an agent."""
        return self.generates and any(view.runs_task or view.tools for view in self.views)

    @property
    def eval_temperature(self) -> float:
        if self.eval.temperature is not None:
            return self.eval.temperature
        return self.rollout.temperature if self.eval.samples_per_prompt > 1 else 0.0

    def new_tokens(self, split: str) -> int:
        """Return the maximum length of a response or a turn, for the split `train` or `eval`."""
        return (split == "eval" and self.eval.max_new_tokens) or self.rollout.max_new_tokens

    def spreads_groups(self, split: Split) -> bool:
        """Return whether the responses to a prompt of a split are generated on several replicas."""
        if self.rollout.spread_groups is not None:
            return self.rollout.spread_groups
        return self.generates and any(
            view.new_tokens(split) >= max(SPREAD_TOKENS, 2 * view.data.max_prompt_tokens)
            for view in self.sources(split)
        )

    def response_tokens(self, split: str) -> int:
        """Return the most tokens that may follow a prompt. In an episode, they include the observations."""
        if self.is_mixture:
            return max(view.response_tokens(split) for view in self.sources(split))
        rollout, turn = self.rollout, self.new_tokens(split)
        if not self.multi_turn:
            return turn
        observation = rollout.max_observation_tokens + TEMPLATE_TOKENS
        return rollout.max_episode_tokens or rollout.max_turns * (turn + observation)

    def max_prompt_length(self, positions: int, split: str) -> int:
        """Return the most tokens that a usable row of `split` may have, for a model with `positions` of context."""
        positions = self.model.max_positions or positions
        if not self.generates:
            return min(self.data.max_tokens, positions)
        if (new := self.new_tokens(split)) >= positions:
            key = "eval" if split == "eval" and self.eval.max_new_tokens else "rollout"
            problem = f"{key}.max_new_tokens={new}: the model has only {positions} positions, for prompt and response"
            raise UserError(self.origin.explain(f"{problem} together; lower it, or raise model.max_positions"))
        return min(self.data.max_prompt_tokens, positions - new)

    def longest(self, positions: int) -> int:
        """Return the most tokens that a prompt and its response can have together."""
        lengths = (
            view.max_prompt_length(positions, split) + view.response_tokens(split) * self.generates
            for split in self.splits
            for view in self.sources(split)
        )
        return min(max(lengths), self.model.max_positions or positions)

    @property
    def best_metric(self) -> str:
        return self.checkpoint.best_metric or ("eval/reward" if self.generates else "eval/loss")

    @property
    def teacher_model(self) -> Model | None:
        """The teacher for distillation, or None if the run does not load one."""
        if not self.teacher.path or self.eval.only:
            return None
        return Model(path=self.teacher.path, revision=self.teacher.revision, vision=self.model.vision)

    def identity(self) -> dict[str, Any]:
        """Return the settings that affect what is learned. A checkpoint is resumed only if they are unchanged."""
        flat = flatten(self.model_dump(mode="json", include=set(Config.model_fields)))
        flat |= mixture.identity(self)
        flat["rollout.gpus"] = "some" if self.rollout.gpus else 0
        # The data is compared by content, not by path. A constant learning rate does not depend on the number of steps.
        free = {"data.train", "train.epochs"} | ({"train.steps"} if self.train.schedule == "constant" else set())
        return {key: value for key, value in flat.items() if key not in free and not operational(key)}


def operational(key: str) -> bool:
    """Return whether the dotted `key` is one of `OPERATIONAL`, and so may change when a run is resumed."""
    if key.startswith("services."):
        return key.split(".", 2)[-1] in OPERATIONAL_OF_SERVICES
    return any(key.startswith(entry) if entry.endswith(".") else key == entry for entry in OPERATIONAL)
