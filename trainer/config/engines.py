"""The model, and how vLLM and Megatron-Core run it."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from trainer.config import passthrough
from trainer.config.types import Names, Share, Text, only
from trainer.core.schema import Section


class Model(Section):
    path: Text = Field(description="A Hugging Face hub id or a folder.")
    revision: str | None = Field(None, description="The hub revision. Pinned to a commit at submission.")
    max_positions: PositiveInt | None = Field(None, description="Allow longer sequences than its config.json does.")
    dtype: Literal["auto", "bfloat16", "float32"] = Field("auto", description="`auto`: bfloat16 on GPUs, else float32.")


class Rollout(Section):
    max_new_tokens: PositiveInt = Field(1024, description="The longest answer.")
    temperature: float = Field(1.0, ge=0.01, description="Applied in generation and in the loss alike.")
    top_p: Annotated[float, only(1.0, "a cut-off would make sampled and trained probabilities differ")] = Field(
        1.0, description="Must be 1: the loss is over the whole vocabulary."
    )
    gpus: NonNegativeInt = Field(0, description="Ranks set aside to generate one step ahead. 0: all take turns.")
    tp: PositiveInt = Field(1, description="vLLM's tensor-parallel size. It may span nodes.")
    ep: PositiveInt = Field(1, description="1 cuts each expert over those ranks; `rollout.tp` deals them out whole.")
    bucket_mib: PositiveFloat = Field(512, description="The most that a rank sends or receives at once in a hand-over.")
    merge_lora: bool = Field(False, description="Give vLLM merged weights, even where it could apply the adapters.")
    gpu_memory_utilization: float = Field(0.6, gt=0, lt=1, description="vLLM's share of a GPU while it is awake.")
    vllm: Annotated[dict[str, Any], AfterValidator(passthrough.check_vllm)] = Field(
        {}, description="Passed to vLLM's `EngineArgs`."
    )


class Train(Section):
    backend: Literal["megatron", "fsdp"] = Field(
        "megatron", description="`fsdp` trains any causal model of transformers."
    )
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
    freeze_vision: bool = Field(False, description="Do not train the vision tower. With LoRA it is never trained.")
    megatron: Annotated[dict[str, Any], AfterValidator(passthrough.check_megatron)] = Field(
        {}, description="Passed to Megatron-Core's model, DDP or optimizer config."
    )


class Lora(Section):
    rank: NonNegativeInt = Field(0, description="0 trains every weight.")
    alpha: PositiveFloat | None = Field(None, description="Adapters are scaled by `alpha / rank`. Default: `rank`.")
    targets: Names | None = Field(
        None, description="`attention`, `mlp`, `experts`, or names such as `q_proj`. Default: all that the model has."
    )

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 1.0
