"""Megatron's MoE layer, with dispatchers that sum each token's expert outputs in float32 and in a fixed order.

Without Transformer Engine, Megatron's own dispatchers sum with bfloat16 atomics on a GPU, both in the combine and in
the backward pass of the dispatch. Two passes over the same tokens could then choose different experts in later layers.
"""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.token_dispatcher import MoEAllGatherTokenDispatcher, MoEAlltoAllTokenDispatcher
from torch import Tensor

from trainer.backends.ops.indexing import Map, with_backward
from trainer.backends.ops.interface import Ops


def _sort_by_expert(chosen: Tensor, weights: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the token and the router's weight of each of the `count` choices, sorted by expert and then by token.

    `chosen` and `weights` are [tokens, experts].
    """
    indices = chosen.T.flatten().argsort(descending=True, stable=True)[:count]
    return indices % len(chosen), weights.T.flatten().index_select(0, indices)


class AllToAll(MoEAlltoAllTokenDispatcher):
    """Sends a copy of each token to each of its experts. The token's own rank sums what comes back."""

    def dispatch_preprocess(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        self.hidden_shape = hidden.shape
        self.tokens_per_expert = self._maybe_dtoh_and_synchronize("before_permutation_1", self.preprocess(chosen))
        self.row_tokens, weights = _sort_by_expert(chosen, weights, self.num_out_tokens)
        return self.config.ops.gather_rows(hidden.flatten(0, -2), self.row_tokens), weights

    def dispatch_postprocess(self, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        for point in ("before_permutation_2", "before_finish"):
            self.tokens_per_expert = self._maybe_dtoh_and_synchronize(point, self.tokens_per_expert)
        if self.num_local_experts > 1:
            by_expert, self.by_sender = self.config.ops.regrouping(self.num_global_tokens_per_local_expert, rows.device)
            rows, weights = by_expert(rows), by_expert(weights)
        return rows, self.tokens_per_expert, weights

    def combine_preprocess(self, rows: Tensor) -> Tensor:
        return self.by_sender(rows) if self.num_local_experts > 1 else rows

    def combine_postprocess(self, rows: Tensor) -> Tensor:
        return self.config.ops.sum_rows(rows, self.row_tokens, self.hidden_shape[:-1].numel()).view(self.hidden_shape)


class AllGather(MoEAllGatherTokenDispatcher):
    """Sends all tokens to all ranks. Each rank sums its own experts' outputs, and the ranks' sums are added up."""

    routing_map: Tensor

    def token_dispatch(self, hidden: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        group, first = self.tp_ep_group, self.local_expert_indices[0]
        chosen, weights = (
            tensor_parallel.gather_from_sequence_parallel_region(each, group=group).narrow(
                1, first, self.num_local_experts
            )
            for each in (self.routing_map, weights)
        )
        self.tokens_per_expert = chosen.sum(0).cpu()
        row_tokens, weights = _sort_by_expert(chosen, weights, int(self.tokens_per_expert.sum()))
        self.spread, self.collect = _exchanges(row_tokens, len(chosen), group, self.config.ops)
        return with_backward(hidden, self.spread, self.collect), weights

    def dispatch_postprocess(self, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return rows, self.tokens_per_expert, weights

    def combine_preprocess(self, rows: Tensor) -> Tensor:
        return rows

    def token_combine(self, rows: Tensor) -> Tensor:
        return with_backward(rows, self.collect, self.spread)


def _exchanges(row_tokens: Tensor, tokens: int, group: Any, ops: Ops) -> tuple[Map, Map]:
    """Return the collective from this rank's tokens to its experts' rows, and the one that sums the rows back.

    `row_tokens` says which of the group's `tokens` each row is. Each collective is the other's backward pass.
    """

    def spread(own: Tensor) -> Tensor:
        return tensor_parallel.gather_from_sequence_parallel_region(own, group=group).index_select(0, row_tokens)

    def collect(rows: Tensor) -> Tensor:
        if group.size() == 1:
            return ops.sum_by_index(rows, row_tokens, tokens, rows.dtype)
        partial = ops.sum_by_index(rows, row_tokens, tokens, torch.float32)
        return tensor_parallel.reduce_scatter_to_sequence_parallel_region(partial, group).type_as(rows)

    return spread, collect


DISPATCHERS = {"alltoall": AllToAll, "allgather": AllGather}


class ExpertLayer(MoELayer):
    """Megatron's MoE layer, with one of the dispatchers above."""

    def __init__(self, config: TransformerConfig, pg_collection: ProcessGroupCollection, **options: Any) -> None:
        super().__init__(config, pg_collection=pg_collection, **options)
        self.token_dispatcher = DISPATCHERS[config.moe_token_dispatcher_type](
            self.num_local_experts, self.local_expert_indices, config, pg_collection
        )
