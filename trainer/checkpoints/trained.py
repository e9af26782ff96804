"""Reads the model of a checkpoint one slice at a time, without building a trainer."""

import torch
from torch import Tensor

from trainer.checkpoints.shards import Reader
from trainer.config import Config
from trainer.models import adapters
from trainer.models.slices import TensorSlice
from trainer.weights.merging import merge
from trainer.weights.pretrained import Pretrained


class CheckpointWeights:
    """A checkpoint's weights. Those that it does not hold were frozen, and come from the base model."""

    def __init__(self, config: Config, base: Pretrained, checkpoint: Reader | None, dtype: torch.dtype) -> None:
        self._base, self._checkpoint, self._dtype, self._scale = base, checkpoint, dtype, config.lora.scale
        self._float32 = {weight.name for weight in base.architecture.weights if weight.float32}
        self._adapted = {
            weight.name: (adapter, place)
            for adapter in (adapters.describe(base.architecture, config.lora) if checkpoint else [])
            for place, weight in enumerate(adapter.base.parts)
            if adapter.down.stacked or place == adapter.part
        }

    def read(self, region: TensorSlice, merged: bool = True) -> Tensor:
        """Return a part of a tensor, by default with its adapter merged as in a run's own export."""
        values = self._plain(region)
        if not merged or region.name not in self._adapted:
            return values
        (adapter, place), index = self._adapted[region.name], region.index()
        weight, down, up = adapter.base.parts[place], adapter.down.region, adapter.up.region
        if weight.stacked:
            left, right = self._plain(down).mT, self._plain(up).mT
            return merge(values, left[index[:2]], right[index[0], :, index[2]], self._scale, region)
        if weight.expert is not None:  # the expert's matrices lie one below the other in its `up`
            row = place % (len(adapter.base.parts) // down.shape[0]) * weight.shape[0]
            down, up = (each.narrow(0, weight.expert, weight.expert + 1) for each in (down, up))
            up = up.narrow(1, row, row + weight.shape[0])
        left, right = (self._plain(each).view(each.shape[-2:]) for each in (up, down))
        return merge(values, left[index[0]], right[:, index[1]], self._scale, region)

    def _plain(self, region: TensorSlice) -> Tensor:
        dtype = torch.float32 if region.name in self._float32 else self._dtype
        if not (self._checkpoint and self._checkpoint.holds("weight", region.name)):
            return self._base.stored.read(region).to(dtype)
        values = torch.empty(region.shape, dtype=dtype, device="cpu")
        self._checkpoint.fill([("weight", region, values)])
        return values
