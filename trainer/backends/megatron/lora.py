"""LoRA for Megatron's linear layers."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.backends.megatron.layers import TensorParallel, parameter, replicated
from trainer.backends.ops.grouped_mm import grouped
from trainer.models.adapters import Adapter
from trainer.models.weights import Weight

GROUPED_ALIGNMENT = 8  # grouped matrix products need rows that are a multiple of 16 bytes


class LowRank(nn.Module):
    """The LoRA adapters of one linear layer, which may fuse several of the checkpoint's matrices.

    Only the low-rank activations between the two factors are exchanged between tensor-parallel ranks.
    """

    def __init__(
        self, adapters: Sequence[Adapter], shapes: dict[str, tuple[int, ...]], scale: float, tp: TensorParallel
    ) -> None:
        """`shapes` has the shape of this rank's shard of each tensor, by name."""
        super().__init__()

        def factor(weight: Weight) -> nn.Parameter:
            if weight.stacked:
                return parameter(tp.config, *shapes[weight.name], allreduce=False)
            return (replicated if weight.axis is None else parameter)(tp.config, *shapes[weight.name])

        self.downs = nn.ParameterDict({str(adapter.part): factor(adapter.down) for adapter in adapters})
        self.ups = nn.ParameterDict({str(adapter.part): factor(adapter.up) for adapter in adapters})
        self.scale, self.tp, self.enabled = scale, tp, True
        parts = adapters[0].base.parts
        self.axis = parts[0].axis
        self.widths = [] if parts[0].routed else [shapes[part.name][0] for part in parts]

    def attach(self, linear: nn.Module) -> None:
        """Add the adapters' output to that of `linear`, for as long as they are `enabled`."""

        def add(_: nn.Module, inputs: tuple[Tensor, ...], result: tuple[Tensor, None]) -> tuple[Tensor, None]:
            return (result[0] + self(*inputs), result[1]) if self.enabled else result

        linear.lora = self
        linear.register_forward_hook(add)

    def forward(self, hidden: Tensor, ends: Tensor | None = None) -> Tensor:
        if ends is not None:
            down, up = self.downs["0"], self.ups["0"]
            padding = -down.shape[1] % GROUPED_ALIGNMENT
            narrow = grouped(hidden, F.pad(down, (0, 0, 0, padding)).mT, ends)
            return grouped(narrow * self.scale, F.pad(up, (0, padding)).mT, ends)
        narrow = F.linear(hidden, torch.cat(list(self.downs.values()))) * self.scale
        if self.axis is not None:
            narrow = self.tp.collect(narrow) if self.axis else self.tp.spread(narrow)
        ups = [self.ups.get(str(part), hidden.new_empty(width, 0)) for part, width in enumerate(self.widths)]
        return F.linear(narrow, torch.block_diag(*ups))
