"""Builds Megatron-Core's GPT model, with no Transformer Engine."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from trainer import passthrough
from trainer.batch import PackedBatch, TokenStats
from trainer.config import Train
from trainer.devices import Device
from trainer.errors import UserError
from trainer.models import Architecture
from trainer.policy import attention, head, rope


def engine_config[C](kind: type[C], train: Train, **ours: Any) -> C:
    """One of Megatron's configs, with the user's `train.megatron` options that belong to it."""
    theirs = passthrough.meant_for(kind, train.megatron)
    try:
        return kind(**ours | theirs)
    except (AssertionError, ValueError) as error:
        if not theirs:
            raise
        raise UserError(f"train.megatron={theirs}: Megatron-Core refuses it ({error}); change or drop it") from error


class LanguageModel(GPTModel):
    def __init__(
        self, architecture: Architecture, train: Train, device: Device, groups: ProcessGroupCollection
    ) -> None:
        recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
        config = engine_config(
            TransformerConfig,
            train,
            num_layers=architecture.layers,
            hidden_size=architecture.hidden,
            num_attention_heads=architecture.heads,
            num_query_groups=architecture.kv_heads,
            kv_channels=architecture.head_size,
            normalization="RMSNorm",
            gated_linear_unit=True,
            activation_func=F.silu,
            add_bias_linear=False,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            params_dtype=device.dtype,
            bf16=device.dtype == torch.bfloat16,
            transformer_impl="local",
            perform_initialization=False,
            # Megatron then sums gradients over micro-batches and ranks; the loss brings its own denominator.
            calculate_per_token_loss=True,
            **architecture.megatron,
            **(recompute if train.recompute else {}),
        )
        spec = get_gpt_layer_local_spec(normalization="RMSNorm", qk_layernorm=config.qk_layernorm)
        spec.submodules.self_attention.submodules.core_attention = attention.PackedAttention
        super().__init__(
            config,
            spec,
            architecture.vocabulary,
            architecture.max_positions,
            share_embeddings_and_output_weights=architecture.tied,
            position_embedding_type="none",
            pg_collection=groups,
        )
        self.to(device.torch_device, device.dtype)
        # Not a buffer: it must stay in float32.
        self.frequencies = rope.frequencies(architecture.rope, architecture.head_size).to(device.torch_device)

    def forward(self, batch: PackedBatch, temperature: float) -> TokenStats:
        def statistics(hidden_states: Tensor, output_weight: Tensor | None, **unused: Any) -> TokenStats:
            weight = self.output_layer.weight if output_weight is None else output_weight
            return head.token_stats(hidden_states[batch.target_rows, 0], weight, batch.targets, temperature)

        return super().forward(
            batch.tokens[None],
            batch.positions[None],
            attention_mask=None,
            packed_seq_params=attention.segments(batch),
            output_processor=statistics,
        )

    def _preprocess(self, input_ids: Tensor, position_ids: Tensor, **arguments: Any) -> tuple[Any, ...]:
        """Rotary angles follow the batch's explicit positions, where Megatron's would count from its start."""
        embedded, _, *rest = super()._preprocess(input_ids, position_ids, **arguments)
        angles = position_ids[0, :, None] * self.frequencies
        return embedded, angles.repeat(1, 2)[:, None, None], *rest
