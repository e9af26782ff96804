"""The operations that a back end calls, each of which is either its plain reference or a fused kernel."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.backends.ops import activations, flash, head, indexing, norm, products, recurrent, rope
from trainer.batch.packed import PackedBatch
from trainer.devices.base import FlashKernel


@dataclass(frozen=True)
class Ops:
    """By default, every operation is its reference. `trainer.backends.kernels.choose` replaces some of them."""

    fused: frozenset[str] = frozenset()  # the names of the kernels in use
    token_stats: Callable[..., Tensor] = head.token_stats
    swiglu: Callable[..., Tensor] = activations.swiglu
    flash_kernel: FlashKernel = flash.TORCH
    sum_by_index: indexing.Sum = indexing.sum_by_index
    regrouping: Callable[[Tensor, torch.device], tuple[indexing.Map, indexing.Map]] = indexing.regrouping
    add_product: Callable[[Tensor, Tensor, Tensor], None] = products.add_product
    rotated_heads: Callable[..., tuple[Tensor, Tensor, Tensor]] = rope.rotated_heads
    norm_and_residual: Callable[[Tensor, Tensor, float, bool], tuple[Tensor, Tensor]] = norm.norm_and_residual
    convolve: Callable[[Tensor, Tensor], Tensor] = recurrent.convolve
    delta_rule: Callable[..., tuple[Tensor, Tensor]] = recurrent.delta_rule

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        batch: PackedBatch,
        scale: float,
        window: int | None,
        sinks: Tensor | None,
    ) -> Tensor:
        return flash.attend(query, key, value, batch, scale, window, sinks, self.flash_kernel, self.sum_by_index)

    def gather_rows(self, values: Tensor, index: Tensor) -> Tensor:
        return indexing.gather_rows(values, index, self.sum_by_index)

    def sum_rows(self, values: Tensor, index: Tensor, count: int) -> Tensor:
        return indexing.sum_rows(values, index, count, self.sum_by_index)


PLAIN = Ops()
