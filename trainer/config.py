"""The typed settings of a training run."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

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

from trainer import passthrough
from trainer.schema import Section, flatten

FORMAT = 1
BUILTIN = "builtin:"

# Settings that decide how the work is laid out, watched and stored, but not what is learned.
OPERATIONAL = (
    "version",
    "name",
    "runs_dir",
    "from",
    "checkpoint.",
    "data.eval",
    "eval.",
    "log.",
    "scoring.",
    "watchdog.",
    "rollout.bucket_mib",
    "rollout.ep",
    "rollout.gpu_memory_utilization",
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


def only(allowed: object, reason: str) -> AfterValidator:
    def check(value: Any) -> Any:
        if value != allowed:
            raise ValueError(f"{reason}; use {allowed}")
        return value

    return AfterValidator(check)


def _folder_name(name: str) -> str:
    if not name.isprintable() or "/" in name or name[0] in ".-" or len(name.encode()) > 200:
        raise ValueError("names a folder, so keep it to 200 printable bytes with no `/` and no leading `.` or `-`")
    return name


def _listed(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


Text = Annotated[str, Field(min_length=1)]
Share = Annotated[float, Field(ge=0, lt=1)]


class Model(Section):
    path: Text = Field(description="A Hugging Face hub id or a folder.")
    revision: str | None = Field(None, description="The hub revision. Pinned to a commit at submission.")
    dtype: Literal["auto", "bfloat16", "float32"] = Field("auto", description="`auto`: bfloat16 on GPUs, else float32.")


class Data(Section):
    train: Text = Field(description="A JSONL file, a folder of them, or `builtin:addition`.")
    eval: Text | None = Field(None, description="Held-out prompts. A built-in task brings its own.")
    max_prompt_tokens: PositiveInt = Field(1024, description="Longer prompts are skipped and counted.")
    shuffle: bool = Field(True, description="Draw each epoch in a new seeded order.")

    @property
    def held_out(self) -> str | None:
        return self.eval or (self.train if self.train.startswith(BUILTIN) else None)


class Scoring(Section):
    workers: PositiveInt | None = Field(None, description="Reward processes a rank. Default: its CPUs, at most 8.")
    timeout_seconds: PositiveFloat = Field(60, description="A slower reward call is killed and counted as a fault.")


class Algorithm(Section):
    name: Literal["grpo"] = Field("grpo", description="The algorithm.")
    prompts_per_step: PositiveInt = Field(64, description="Prompts in one rollout batch, over all ranks.")
    samples_per_prompt: int = Field(8, ge=2, description="Answers compared with each other.")
    updates_per_step: PositiveInt = Field(1, description="Optimizer updates that share out one rollout batch.")
    clip: float = Field(0.2, gt=0, lt=1, description="The probability ratio is clipped to 1 ± this.")
    kl_coef: NonNegativeFloat = Field(0.0, description="Weight of the k3 KL penalty against the base model.")

    @property
    def samples_per_step(self) -> int:
        return self.prompts_per_step * self.samples_per_prompt


class Rollout(Section):
    max_new_tokens: PositiveInt = Field(1024, description="The longest answer.")
    temperature: float = Field(1.0, ge=0.01, description="Applied in generation and in the loss alike.")
    top_p: Annotated[float, only(1.0, "a cut-off would make sampled and trained probabilities differ")] = Field(
        1.0, description="Must be 1: the loss is over the whole vocabulary."
    )
    tp: PositiveInt = Field(1, description="vLLM's tensor-parallel size. It may span nodes.")
    ep: PositiveInt = Field(1, description="1 cuts each expert over those ranks; `rollout.tp` deals them out whole.")
    bucket_mib: PositiveFloat = Field(512, description="The most that a rank sends or receives at once in a hand-over.")
    gpu_memory_utilization: float = Field(0.6, gt=0, lt=1, description="vLLM's share of a GPU while it is awake.")
    vllm: Annotated[dict[str, Any], AfterValidator(passthrough.check_vllm)] = Field(
        {}, description="Passed to vLLM's `EngineArgs`."
    )


class Train(Section):
    backend: Literal["megatron"] = Field("megatron", description="The training engine.")
    steps: PositiveInt = Field(100, description="Rollout batches to train on.")
    lr: NonNegativeFloat = Field(1e-6, description="The peak learning rate.")
    warmup_steps: NonNegativeInt = Field(0, description="Steps of linear warm-up.")
    schedule: Literal["constant", "linear", "cosine"] = Field("constant", description="The decay after warm-up.")
    betas: tuple[Share, Share] = Field((0.9, 0.999), description="AdamW's betas.")
    eps: PositiveFloat = Field(1e-8, description="AdamW's epsilon.")
    weight_decay: NonNegativeFloat = Field(0.01, description="Not applied to norms and biases.")
    max_grad_norm: NonNegativeFloat = Field(1.0, description="Gradients are clipped to this norm; 0 turns it off.")
    micro_batch_tokens: PositiveInt | None = Field(
        None, description="Tokens packed into one pass. Default: 4096 on GPUs and 1024 on CPU, times `train.cp`."
    )
    logprob_batch_tokens: PositiveInt | None = Field(
        None, description="The same for passes without gradients. Default: twice `train.micro_batch_tokens`."
    )
    recompute: bool = Field(False, description="Recompute each layer's activations in the backward pass.")
    max_prob_error: float = Field(1.5, gt=1, description="Three steps in a row above this stop the run.")
    optimizer_on_host: bool = Field(False, description="Keep and update master weights and moments in host memory.")
    tp: PositiveInt = Field(1, description="Tensor-parallel size.")
    sequence_parallel: bool | None = Field(None, description="Those ranks also share out tokens. Default: they do.")
    pp: PositiveInt = Field(1, description="Pipeline-parallel size.")
    first_stage_layers: PositiveInt | None = Field(None, description="Default: chosen, and printed.")
    last_stage_layers: PositiveInt | None = Field(None, description="Default: chosen, and printed.")
    cp: PositiveInt = Field(1, description="Context-parallel size.")
    ep: PositiveInt = Field(1, description="Expert-parallel size.")
    dispatcher: Literal["alltoall", "allgather"] = Field("alltoall", description="How tokens reach their experts.")
    freeze_router: bool = Field(False, description="Do not train the routers. With LoRA they are never trained.")
    megatron: Annotated[dict[str, Any], AfterValidator(passthrough.check_megatron)] = Field(
        {}, description="Passed to Megatron-Core's model, DDP or optimizer config."
    )


class Lora(Section):
    rank: NonNegativeInt = Field(0, description="0 trains every weight.")
    alpha: PositiveFloat | None = Field(None, description="Adapters are scaled by `alpha / rank`. Default: `rank`.")
    targets: Annotated[list[Text], BeforeValidator(_listed), Field(min_length=1)] | None = Field(
        None, description="`attention`, `mlp`, `experts`, or names such as `q_proj`. Default: all that the model has."
    )

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 1.0


class Checkpoint(Section):
    every_steps: NonNegativeInt = Field(10, description="0 turns it off. The last step is always saved.")
    every_minutes: NonNegativeFloat = Field(30, description="Since the last save, even within a step; 0 turns it off.")
    keep: PositiveInt = Field(2, description="How many stay, counted over all attempts.")


class Eval(Section):
    every_steps: NonNegativeInt = Field(10, description="Also before the first step and after the last; 0 for never.")
    samples_per_prompt: PositiveInt = Field(1, description="Answers to each held-out prompt.")
    temperature: NonNegativeFloat | None = Field(
        None, description="Default: 0 for one sample a prompt, else `rollout.temperature`."
    )


class Log(Section):
    samples: NonNegativeInt = Field(16, description="Answers kept in `samples/` for each step and evaluation.")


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
    reward: Text = Field("math", description="`math`, or `FILE.py:function`.")
    scoring: Scoring = Scoring()
    algorithm: Algorithm = Algorithm()
    rollout: Rollout = Rollout()
    train: Train = Train()
    lora: Lora = Lora()
    checkpoint: Checkpoint = Checkpoint()
    eval: Eval = Eval()
    log: Log = Log()
    watchdog: Watchdog = Watchdog()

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
        for key, value in evaluation.model_dump(exclude_defaults=True).items():
            if not self.evaluates and (key, value) != ("every_steps", 0):
                remedy = "set data.eval" if self.data.held_out is None else "raise eval.every_steps from 0"
                raise ValueError(f"eval.{key}={value}: nothing is evaluated; {remedy}, or drop this setting")
        if self.rollout.ep not in (1, self.rollout.tp):
            raise ValueError(
                f"rollout.ep={self.rollout.ep}: vLLM deals experts out over its tensor-parallel ranks; "
                f"make it 1 or equal to rollout.tp={self.rollout.tp}"
            )
        return self

    @validator(mode="after")
    def _all_used(self) -> Self:
        train, algorithm = self.train, self.algorithm
        given = flatten(self.model_dump(include={"train", "lora"}, exclude_defaults=True))
        for keys, used, condition in (
            ("lora.alpha lora.targets", self.lora.rank > 0, "lora.rank is above 0"),
            ("train.first_stage_layers train.last_stage_layers", train.pp > 1, "train.pp is above 1"),
            (
                "train.megatron.recompute_method train.megatron.recompute_num_layers",
                train.recompute,
                "train.recompute is true",
            ),
            ("train.sequence_parallel", train.tp > 1 or not train.sequence_parallel, "train.tp is above 1"),
            (
                "train.logprob_batch_tokens",
                algorithm.kl_coef > 0 or algorithm.updates_per_step > 1,
                "algorithm.kl_coef is above 0 or algorithm.updates_per_step above 1",
            ),
        ):
            for key in () if used else sorted(given.keys() & keys.split()):
                raise ValueError(f"{key}={given[key]}: has no effect unless {condition}; drop it")
        return self

    @property
    def evaluates(self) -> bool:
        return self.data.held_out is not None and self.eval.every_steps > 0

    def identity(self) -> dict[str, Any]:
        """The settings on which trained steps depend. A checkpoint is continued only under the same ones."""
        flat = flatten(self.model_dump(mode="json", include=set(Config.model_fields)))
        # The content of the data counts, not its path; a constant rate does not depend on the number of steps.
        free = {"data.train"} | ({"train.steps"} if self.train.schedule == "constant" else set())
        return {key: value for key, value in flat.items() if key not in free and not operational(key)}


def operational(key: str) -> bool:
    return any(key.startswith(entry) if entry.endswith(".") else key == entry for entry in OPERATIONAL)
