"""Translates an architecture and a layout into Megatron-Core's config, and into the spec of each layer."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP

from trainer.backends.megatron.attention import GroupedAttention, LatentAttention
from trainer.backends.megatron.delta_net import GatedDeltaNet
from trainer.backends.megatron.dispatch import ExpertLayer
from trainer.backends.megatron.experts import GatedSharedExperts, GroupedExperts, Router
from trainer.backends.megatron.layers import GatedMlp, PostNormedMlp, PreNorm
from trainer.config import Train, passthrough
from trainer.core.errors import UserError
from trainer.models import Architecture
from trainer.models.architecture import Attention, DeltaNet, DenseMlp, Experts, Layer
from trainer.models.parallel import TrainLayout

ACTIVATIONS = {"silu": F.silu, "gelu": partial(F.gelu, approximate="tanh")}


def engine_config[C](kind: type[C], train: Train, **ours: Any) -> C:
    """Build one of Megatron's configs from `ours` and from the options in `train.megatron` that belong to it."""
    theirs = passthrough.meant_for(kind, train.megatron)
    try:
        return kind(**ours | theirs)
    except (AssertionError, ValueError) as error:
        if not theirs:
            raise
        raise UserError(f"train.megatron={theirs}: Megatron-Core refuses it ({error}); change or remove it") from error


def model_config(model: Architecture, train: Train, layout: TrainLayout, dtype: torch.dtype) -> TransformerConfig:
    """Return Megatron's config for the model as a whole."""
    optional: dict[str, Any] = {}
    if train.recompute:
        optional |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    if len(set(layout.stages)) > 1:
        optional["num_layers_in_first_pipeline_stage"] = layout.stages[0]
        optional["num_layers_in_last_pipeline_stage"] = layout.stages[-1]
    if experts := model.experts:
        optional |= {
            "num_moe_experts": experts.num_experts,
            "moe_router_topk": experts.top_k,
            "moe_router_pre_softmax": True,
            "moe_router_dtype": "fp32",
            "moe_router_load_balancing_type": "none",
            "moe_ffn_hidden_size": experts.ffn_hidden_size,
            "moe_shared_expert_intermediate_size": experts.shared_ffn_hidden_size or None,
            "moe_token_dispatcher_type": train.dispatcher,
            "expert_model_parallel_size": layout.ep,
            "expert_tensor_parallel_size": 1,
        }
    config = engine_config(
        TransformerConfig,
        train,
        num_layers=model.num_layers,
        hidden_size=model.hidden,
        # Each layer gets its own sizes from `layer_spec`. Megatron only validates these four against the layout.
        ffn_hidden_size=model.dense_ffn_hidden_size or optional["moe_ffn_hidden_size"],
        num_attention_heads=math.gcd(*(attention.heads for attention in model.attention)),
        num_query_groups=math.gcd(*(attention.kv_heads for attention in model.attention)),
        kv_channels=max(attention.head_size for attention in model.attention),
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_epsilon,
        layernorm_zero_centered_gamma=model.zero_centred_norms,
        gated_linear_unit=True,
        activation_func=ACTIVATIONS[model.activation],
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        transformer_impl="local",
        perform_initialization=False,
        tensor_model_parallel_size=layout.tp,
        sequence_parallel=layout.tp > 1 and train.sequence_parallel is not False,
        pipeline_model_parallel_size=layout.pp,
        context_parallel_size=layout.cp,
        # Megatron then sums gradients over micro-batches and ranks; the loss has its own denominator.
        calculate_per_token_loss=True,
        **optional,
    )
    # Stages tell each other the size of each micro-batch. This is set after validation, since Megatron rejects it
    # with `allgather`. That only needs equal sizes across expert-parallel ranks, which padding ensures.
    config.variable_seq_lengths = layout.pp > 1
    return config


def layer_spec(model: Architecture, layer: Layer) -> ModuleSpec:
    """Return the spec from which Megatron builds one of the model's layers."""
    submodules = TransformerLayerSubmodules(
        input_layernorm=PreNorm,
        self_attention=_mixer_spec(layer.mixer, model.post_norms),
        self_attn_bda=get_bias_dropout_add,
        pre_mlp_layernorm=PreNorm,
        mlp=_mlp_builder(layer.mlp, model.post_norms),
        mlp_bda=get_bias_dropout_add,
    )
    return ModuleSpec(TransformerLayer, submodules=submodules)


def _mixer_spec(mixer: Attention | DeltaNet, post_norm: bool) -> ModuleSpec:
    if isinstance(mixer, DeltaNet):
        return ModuleSpec(GatedDeltaNet, params={"shape": mixer})
    module = LatentAttention if mixer.latent else GroupedAttention
    return ModuleSpec(module, params={"shape": mixer, "post_norm": post_norm})


def _mlp_builder(mlp: DenseMlp | Experts, post_norm: bool) -> partial[Any]:
    linears = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
    if isinstance(mlp, DenseMlp):
        module = PostNormedMlp if post_norm else GatedMlp
        return partial(module.as_mlp_submodule, submodules=linears, ffn_hidden_size=mlp.ffn_hidden_size)
    parts = MoESubmodules(
        experts=partial(GroupedExperts, mlp),
        shared_experts=partial(GatedSharedExperts if mlp.shared_gate else SharedExpertMLP, submodules=linears),
        router=partial(Router, mlp),
    )
    return partial(ExpertLayer, submodules=parts)
