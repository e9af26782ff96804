"""The initial values of LoRA adapters, which are the same for both back ends."""

import math

import torch
from torch import Tensor

from trainer.core import seeds
from trainer.models.adapters import Adapter
from trainer.models.slices import TensorSlice


def initial(adapter: Adapter, region: TensorSlice, seed: int) -> Tensor:
    """Return the initial values of a slice of an adapter. They do not depend on the parallel layout.

    As in PEFT, `up` starts at zero and `down` is uniform.
    """
    if region.name == adapter.up.name:
        return torch.zeros(region.shape)
    generator = torch.Generator().manual_seed(seeds.derive(seed, "lora", region.name))
    bound = 1 / math.sqrt(adapter.down.shape[-1])
    return torch.empty(adapter.down.shape).uniform_(-bound, bound, generator=generator)[region.index()]
