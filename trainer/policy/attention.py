"""Megatron's core attention for packed sequences, on torch's variable-length flash attention."""

from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from trainer.batch import PackedBatch


def segments(batch: PackedBatch) -> PackedSeqParams:
    # To Megatron the batch is one sequence ("sbhd"), so it applies our per-token rotary angles as they are.
    return PackedSeqParams(
        qkv_format="sbhd",
        cu_seqlens_q=batch.query_offsets,
        cu_seqlens_kv=batch.key_offsets,
        max_seqlen_q=batch.longest,
        max_seqlen_kv=batch.longest,
    )


class PackedAttention(torch.nn.Module):
    def __init__(self, *, softmax_scale: float | None, **unused: Any) -> None:
        super().__init__()
        self.scale = softmax_scale

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: None,
        *,
        packed_seq_params: PackedSeqParams,
        **unused: Any,
    ) -> Tensor:
        """[tokens, 1, heads, head size] to [tokens, 1, heads * head size]."""
        packing = packed_seq_params
        output = varlen_attn(
            query[:, 0].contiguous(),
            key[:, 0].contiguous(),
            value[:, 0].contiguous(),
            packing.cu_seqlens_q,
            packing.cu_seqlens_kv,
            packing.max_seqlen_q,
            packing.max_seqlen_kv,
            scale=self.scale,
            window_size=(-1, 0),
            enable_gqa=query.shape[2] != key.shape[2],
        )
        assert isinstance(output, Tensor)
        return output.reshape(len(query), 1, -1)
