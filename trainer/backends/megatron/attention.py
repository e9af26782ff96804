"""Self-attention for Megatron's layers: grouped-query or latent, under tensor, sequence and context parallelism."""

from dataclasses import dataclass, field
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from trainer.backends.megatron.images import Deepstack
from trainer.backends.megatron.layers import Norm, Replicated, TensorParallel, parameter
from trainer.backends.megatron.routing import Routing
from trainer.backends.ops.interface import Ops
from trainer.backends.ops.rope import HeadNorms, Rotation
from trainer.batch.packed import PackedBatch
from trainer.batch.recurrence import Recurrence
from trainer.models.architecture import Attention, Rope


@dataclass
class Packing(PackedSeqParams):
    """The batch, and what is derived from it, which Megatron passes on to each mixer and router."""

    batch: PackedBatch | None = None
    rotations: dict[Rope, Rotation] = field(default_factory=dict)
    routing: Routing | None = None
    recurrence: Recurrence | None = None
    deepstack: Deepstack | None = None


class SelfAttention(nn.Module):
    """What both kinds of attention share: the kernel and the output projection."""

    def __init__(
        self,
        config: TransformerConfig,
        shape: Attention,
        post_norm: bool,
        pg_collection: ProcessGroupCollection,
        **unused: Any,
    ) -> None:
        super().__init__()
        self.shape, self.tp, self.cp = shape, TensorParallel(config, pg_collection.tp), pg_collection.cp
        self.ops: Ops = config.ops
        self.value_size = shape.latent.value_size if shape.latent else shape.head_size
        self.linear_proj = self.tp.rows(shape.heads * self.value_size, config.hidden_size, shape.output_bias)
        self.post_norm = Norm(config, config.hidden_size) if post_norm else nn.Identity()
        self.sinks = parameter(config, shape.heads // self.tp.group.size()) if shape.sinks else None
        self.build(config)

    def build(self, config: TransformerConfig) -> None:
        """Create the modules that `project` needs."""
        raise NotImplementedError

    def project(self, hidden: Tensor, rotate: Rotation) -> tuple[Tensor, ...]:
        """Return this rank's queries, keys, values and, if it has them, output gates, as [tokens, heads, size]."""
        raise NotImplementedError

    def forward(self, hidden: Tensor, *, packed_seq_params: Packing, **unused: Any) -> tuple[Tensor, None]:
        """Return the attention output. It and `hidden` are [tokens, 1, hidden size]."""
        shape, batch = self.shape, packed_seq_params.batch
        assert batch is not None
        query, key, value, *gates = self.project(hidden, packed_seq_params.rotations[shape.rope])
        if self.cp.size() > 1:
            every = tensor_parallel.gather_from_sequence_parallel_region(torch.cat([key, value], -1), group=self.cp)
            key, value = every.split([shape.head_size, self.value_size], -1)
        output = self.ops.attend(query, key, value, batch, shape.scale, shape.window, self.sinks)
        if shape.output_gate:
            output = output * gates[0].sigmoid()
        output, _ = self.linear_proj(output.reshape(len(query), 1, -1))
        return self.post_norm(output), None


class GroupedAttention(SelfAttention):
    """Grouped-query attention, with one fused matrix for queries, keys and values."""

    def build(self, config: TransformerConfig) -> None:
        shape, size = self.shape, self.shape.head_size
        heads = (2 if shape.output_gate else 1) * shape.heads + 2 * shape.kv_heads
        self.linear_qkv = self.tp.columns(config.hidden_size, heads * size, shape.qkv_bias)
        if shape.qk_norm:
            self.q_norm, self.k_norm = (Norm(config, size, per_head=True) for _ in "qk")

    def project(self, hidden: Tensor, rotate: Rotation) -> tuple[Tensor, ...]:
        shape, norms = self.shape, None
        counts = [count // self.tp.group.size() for count in (shape.heads, shape.kv_heads, shape.kv_heads)]
        if shape.qk_norm:
            norms = HeadNorms(self.q_norm.weight, self.k_norm.weight, self.q_norm.epsilon, self.q_norm.zero_centred)
        heads = _heads(self.linear_qkv, hidden, shape.head_size)
        if not shape.output_gate:
            return self.ops.rotated_heads(heads, counts, rotate, norms)
        pairs, keys_and_values = heads.split([2 * counts[0], 2 * counts[1]], 1)
        queries, gates = pairs.unflatten(1, (-1, 2)).unbind(2)
        return *self.ops.rotated_heads(torch.cat([queries, keys_and_values], 1), counts, rotate, norms), gates


class LatentAttention(SelfAttention):
    """Multi-head latent attention (MLA), whose queries, keys and values come from low-rank projections.

    All heads share the rotated part of the key.
    """

    def build(self, config: TransformerConfig) -> None:
        shape, latent = self.shape, self.shape.latent
        assert latent
        self.plain_size = shape.head_size - shape.rope.size
        self.q_down = Replicated(config, config.hidden_size, latent.query_rank)
        self.q_norm = Norm(config, latent.query_rank)
        self.q_up = self.tp.columns(latent.query_rank, shape.heads * shape.head_size)
        self.kv_down = Replicated(config, config.hidden_size, latent.key_rank + shape.rope.size)
        self.kv_norm = Norm(config, latent.key_rank)
        self.kv_up = self.tp.columns(latent.key_rank, shape.heads * (self.plain_size + self.value_size))
        self.q_norm.epsilon = self.kv_norm.epsilon = latent.norm_epsilon

    def project(self, hidden: Tensor, rotate: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        plain, rotated = self.plain_size, self.shape.rope.size
        query = _heads(self.q_up, self.q_norm(self.q_down(hidden)[0]), plain + rotated)
        narrow, _ = self.kv_down(hidden)
        wide = _heads(self.kv_up, self.kv_norm(narrow[..., :-rotated]), plain + self.value_size)
        shared = rotate(self.tp.spread(narrow[..., -rotated:].contiguous())).expand(-1, wide.shape[1], -1)
        query = torch.cat([query[..., :plain], rotate(query[..., plain:])], -1)
        return query, torch.cat([wide[..., :plain], shared], -1), wide[..., plain:]


def _heads(linear: nn.Module, hidden: Tensor, size: int) -> Tensor:
    return linear(hidden)[0].squeeze(1).unflatten(-1, (-1, size))
