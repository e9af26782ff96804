"""Routing replay: makes the routers choose given experts, or records the experts that they choose.

Megatron's own replay keeps its state in a queue of the process, which relies on the order of passes. Here the routes
travel with their micro-batch, so pipelining and recomputation need no care, and other models never see them.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from trainer.devices import Device
from trainer.models import Architecture


@dataclass
class Routing:
    """The experts of the tokens that this rank's routers see in one micro-batch."""

    tokens: int  # in the whole micro-batch, without padding
    rows: Tensor  # which of them each of this rank's tokens is. Padding has the numbers from `tokens` on
    experts: dict[int, Tensor] = field(default_factory=dict)  # by layer: [this rank's tokens, top_k]

    def replay(self, routes: np.ndarray, layers: range, device: Device) -> None:
        """Take this rank's part of a micro-batch's routes. Padding repeats real tokens, and so gets their experts."""
        own = routes[self.rows.numpy() % self.tokens, layers.start : layers.stop]
        experts = device.staged(torch.from_numpy(own.astype(np.int16))).to(device.torch_device, non_blocking=True)
        self.experts = dict(zip(layers, experts.unbind(1), strict=True))

    def decide(self, layer: int, choice: Tensor) -> Tensor:
        """Return the experts that a layer must use. If it has none yet, they are its router's own `choice`."""
        if layer not in self.experts:
            self.experts[layer] = choice.short()
        return self.experts[layer].long()

    def offload(self) -> None:
        self.experts = {layer: experts.cpu() for layer, experts in self.experts.items()}

    def gathered(self, model: Architecture, groups: ProcessGroupCollection, device: torch.device) -> np.ndarray:
        """Return the whole micro-batch's routes, as [tokens, layers, top_k]. Collective over the replica."""
        assert model.experts
        whole = torch.zeros(self.tokens, model.num_layers, model.experts.top_k, dtype=torch.int32, device="cpu")
        real = self.rows < self.tokens
        for layer, experts in self.experts.items():
            whole[self.rows[real], layer] = experts[real].int()
        whole = whole.to(device)
        for group in (groups.tp, groups.cp, groups.pp):
            dist.all_reduce(whole, dist.ReduceOp.MAX, group)
        return np.sort(whole.cpu().numpy().astype(np.min_scalar_type(model.experts.num_experts - 1)))
