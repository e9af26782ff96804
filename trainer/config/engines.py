"""The settings of the model, and of how vLLM generates with it and the training back end trains it."""

from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from trainer.config import passthrough
from trainer.config.types import Fraction, Names, Text, as_list
from trainer.core.schema import Section

MAX_STOP_STRINGS = 64
SPREAD_TOKENS = 2048  # with shorter responses, computing a prompt on several replicas may cost more than it gains


def _top_k(value: int | None) -> int | None:
    if value in (None, 0, -1):  # as vLLM and verl write "no limit"
        return None
    if value is None or value < 2:
        raise ValueError("leaves no choice between tokens, and so no gradient; use at least 2, or -1 for no limit")
    return value


def _routing_replay(value: Any) -> Any:
    """Accept the names under which the two kinds of replay were published."""
    return {"r2": "trainer", "r3": "vllm"}.get(value.lower(), value.lower()) if isinstance(value, str) else value


class Model(Section):
    """`model.*`: the model to train."""

    path: Text = Field(description="The model: a Hugging Face hub id or a folder.")
    revision: str | None = Field(None, description="The model's hub revision. It is pinned to a commit at submission.")
    max_positions: PositiveInt | None = Field(
        None, description="The context length in tokens, to allow longer sequences than the model's config.json does."
    )
    dtype: Literal["auto", "bfloat16", "float32"] = Field(
        "auto", description="`auto`, `bfloat16` or `float32`. `auto` is bfloat16 on GPUs and float32 on CPU."
    )
    vision: Literal["auto", "always"] = Field(
        "auto",
        description="Whether a run uses Qwen3.5's vision encoder. `auto` leaves it out, unless a row has images: the "
        "run then records `always`.",
    )

    @property
    def sees(self) -> bool:
        """Whether a vision tower that the model can do without is used."""
        return self.vision == "always"


class Rollout(Section):
    """`rollout.*`: generation with vLLM."""

    max_new_tokens: PositiveInt = Field(
        1024,
        description="The maximum length of a response, or of each turn of an episode, in tokens.",
    )
    stop: Annotated[list[Text], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)] = Field(
        [],
        max_length=MAX_STOP_STRINGS,
        description=f"Up to {MAX_STOP_STRINGS} strings that end a response or a turn. The string stays in the "
        "response, and is trained on.",
    )
    max_turns: PositiveInt = Field(8, description="The most turns of the policy in an episode.")
    max_episode_tokens: PositiveInt | None = Field(
        None,
        description="The most tokens that an episode adds to its prompt, observations included. Default: enough for "
        "`rollout.max_turns` turns and observations of full length, as far as the model's context allows.",
    )
    max_observation_tokens: int = Field(
        1024,
        ge=16,
        description="A tool's result or an environment's message that has more tokens loses its middle.",
    )
    tool_parser: Text | None = Field(
        None,
        description="The name of vLLM's parser for tool calls, such as `hermes`. Default: the one for the format that "
        "the chat template writes.",
    )
    concurrent_episodes: PositiveInt = Field(
        256, description="The most episodes that a rank plays at a time. Each has a process for its environment."
    )
    lock_step: bool = Field(
        False,
        description="Generate each turn of a replica's episodes as one batch, without the prefix cache of earlier "
        "turns. It is slower, but the timing of the environments then cannot affect the engine's rounding.",
    )
    temperature: float = Field(
        1.0, ge=0.01, le=2, description="The sampling temperature. The trainer applies it to its log-probs too."
    )
    top_p: float = Field(
        1.0,
        gt=0,
        le=1,
        description="Top-p (nucleus) sampling: sample from the most likely tokens whose probabilities add up to this. "
        "The trainer [normalises over the same tokens](losses.md#top-p-and-top-k).",
    )
    top_k: Annotated[int | None, AfterValidator(_top_k)] = Field(
        None, description="Top-k sampling: sample from this many of the most likely tokens. Default, or -1: no limit."
    )
    gpus: NonNegativeInt = Field(
        0,
        description="The number of GPUs that only generate, one step ahead of training (disaggregated, one step "
        "off-policy). With 0, generation and training are colocated and alternate on all GPUs.",
    )
    partial: bool = Field(
        False,
        description="[Partial rollouts](partial-rollouts.md): start more prompts than a step needs, train on those "
        "that finish first, and continue the others under the new weights.",
    )
    max_lag: PositiveInt = Field(
        4,
        description="With `rollout.partial`, the most steps between sampling a token and training on it. At that age, "
        "a step waits for the token's group.",
    )
    spread_groups: bool | None = Field(
        None,
        description="[Deal each prompt's responses over the replicas](models-and-scaling.md#the-load-of-each-replica), "
        f"to even out their load. Default: if the limit on new tokens is at least {SPREAD_TOKENS:,} and twice that on "
        "prompts.",
    )
    tp: PositiveInt = Field(
        1, description="vLLM's tensor-parallel size: the GPUs per vLLM replica. A replica may span nodes."
    )
    ep: PositiveInt = Field(
        1,
        description="vLLM's expert-parallel size: 1 or equal to `rollout.tp`. With 1, every expert is sharded over the "
        "`rollout.tp` GPUs of a replica. Otherwise each of those GPUs holds a share of the experts, "
        "unsharded.",
    )
    bucket_mib: PositiveFloat = Field(
        512, description="The bucket size of the weight sync, in MiB: the most that a rank sends or receives at once."
    )
    merge_lora: bool = Field(
        False,
        description="Merge the LoRA adapters into the weights that vLLM receives, even where vLLM could apply the "
        "adapters itself.",
    )
    gpu_memory_utilization: float = Field(
        0.6,
        gt=0,
        lt=1,
        description="The fraction of a GPU's memory that vLLM uses for its weights and KV cache while it generates.",
    )
    vllm: Annotated[dict[str, Any], AfterValidator(passthrough.check_vllm)] = Field(
        {}, description="Extra options for vLLM's `EngineArgs`."
    )

    @property
    def cuts_distribution(self) -> bool:
        """Whether training samples from only some of the vocabulary."""
        return self.top_p < 1 or self.top_k is not None


KernelName = Literal[
    "all", "head", "swiglu", "attention", "permutation", "accumulation", "rope", "norm", "convolution", "delta_rule"
]


class Train(Section):
    """`train.*`: the optimizer, the micro-batches and the trainer's parallelism."""

    backend: Literal["megatron", "fsdp"] = Field(
        "megatron",
        description="The training back end: `megatron` (Megatron-Core, for the supported model families) or `fsdp` "
        "(for any causal language model in transformers).",
    )
    steps: PositiveInt = Field(
        100,
        description="The number of training steps. Each trains on one rollout batch.",
    )
    epochs: PositiveFloat | None = Field(
        None,
        le=1e6,
        description="The run's length in [epochs](mixtures.md#epochs), instead of `train.steps`. An epoch trains on as "
        "many prompts as the training data has rows.",
    )
    lr: NonNegativeFloat = Field(1e-6, description="The peak learning rate.")
    warmup_steps: NonNegativeInt = Field(0, description="Steps of linear learning-rate warm-up.")
    schedule: Literal["constant", "linear", "cosine"] = Field(
        "constant",
        description="The learning rate after warm-up: `constant`, or `linear` or `cosine` decay towards "
        "`train.min_lr` at the end of the run.",
    )
    min_lr: NonNegativeFloat = Field(0.0, description="The floor of the learning rate, at which its decay ends.")
    betas: tuple[Fraction, Fraction] = Field((0.9, 0.999), description="AdamW's betas.")
    eps: PositiveFloat = Field(1e-8, description="AdamW's epsilon.")
    weight_decay: NonNegativeFloat = Field(
        0.01, description="AdamW's weight decay. It is not applied to norms and biases."
    )
    max_grad_norm: NonNegativeFloat = Field(
        1.0, description="Gradients are clipped to this norm; 0 turns clipping off."
    )
    micro_batch_tokens: PositiveInt | None = Field(
        None,
        description="The most tokens packed into one micro-batch. Default: 4096 on GPUs and 1024 on CPU, times "
        "`train.cp`.",
    )
    logprob_batch_tokens: PositiveInt | None = Field(
        None,
        description="The same limit for forward passes without gradients, which compute log-probs. Default: twice "
        "`train.micro_batch_tokens`.",
    )
    chunk_logits: PositiveInt | None = Field(
        None,
        description="The most logits that the output head computes at a time on one rank. Each takes up to 12 "
        "bytes. Default: 64M.",
    )
    disable_kernels: Annotated[list[KernelName], BeforeValidator(as_list)] = Field(
        [],
        description="The [fused kernels](kernels.md) to replace with plain torch on GPUs: `all`, or some of `head`, "
        "`swiglu`, `attention`, `permutation`, `accumulation`, `rope`, `norm`, `convolution` and `delta_rule`.",
    )
    recompute: bool = Field(
        False,
        description="Activation (gradient) checkpointing: save memory by recomputing each layer's activations in the "
        "backward pass.",
    )
    max_prob_error: float = Field(
        1.5,
        gt=1,
        description="Stop the run if `train/prob_error`, the mismatch between vLLM's and the trainer's token "
        "probabilities, is above this for three steps in a row. 1 would be an exact match.",
    )
    optimizer_on_host: bool = Field(
        False,
        description="Keep the master weights and Adam's moments in host memory, and run the optimizer on the CPU.",
    )
    keep_gathered: bool = Field(
        False,
        description="With FSDP2, gather the weights once for all micro-batches of an update, instead of twice for "
        "each. Every GPU then needs room for all the weights.",
    )
    tp: PositiveInt = Field(1, description="The trainer's tensor-parallel size.")
    sequence_parallel: bool | None = Field(
        None,
        description="Sequence parallelism: also shard activations by token over the tensor-parallel ranks. Default: on "
        "if `train.tp` is above 1.",
    )
    pp: PositiveInt = Field(1, description="The trainer's pipeline-parallel size.")
    first_stage_layers: PositiveInt | None = Field(
        None, description="Layers in the first pipeline stage. Default: chosen automatically, and printed."
    )
    last_stage_layers: PositiveInt | None = Field(
        None, description="Layers in the last pipeline stage. Default: chosen automatically, and printed."
    )
    cp: PositiveInt = Field(1, description="The trainer's context-parallel size.")
    ep: PositiveInt = Field(1, description="The trainer's expert-parallel size.")
    dispatcher: Literal["alltoall", "allgather"] = Field(
        "alltoall",
        description="Megatron's MoE token dispatcher, which sends tokens to their experts: `alltoall` or `allgather`.",
    )
    freeze_router: bool = Field(False, description="Do not train the MoE routers. With LoRA they are never trained.")
    routing_replay: Annotated[Literal["trainer", "vllm"] | None, BeforeValidator(_routing_replay)] = Field(
        None,
        description="[Routing replay](losses.md#routing-replay) for MoE models: send each token to the experts that "
        "the `trainer` chose before the step's first update (R2), or that `vllm` chose (R3). Default: off.",
    )
    freeze_vision: bool = Field(False, description="Do not train the vision encoder. With LoRA it is never trained.")
    megatron: Annotated[dict[str, Any], AfterValidator(passthrough.check_megatron)] = Field(
        {},
        description="Extra options for Megatron-Core's model, DDP or optimizer config. Only some are allowed; the "
        "error for any other lists them.",
    )

    def allows_kernel(self, name: str) -> bool:
        """Return whether the user has left a fused kernel on."""
        return not {"all", name} & set(self.disable_kernels)


class Lora(Section):
    """`lora.*`: low-rank adapters."""

    rank: NonNegativeInt = Field(
        0, description="The rank of the LoRA adapters. 0 turns LoRA off and trains all weights."
    )
    alpha: PositiveFloat | None = Field(
        None,
        description="The adapters' output is scaled by `alpha / rank`. Default: `lora.rank`, which gives a scale of 1.",
    )
    targets: Names | None = Field(
        None,
        description="The modules that get adapters: `attention`, `mlp`, `experts`, or names such as `q_proj`. Default: "
        "all of these that the model has.",
    )

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 1.0
