"""The policy under FSDP2."""

import math
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.backends.base import Policy
from trainer.backends.fsdp.network import FsdpNetwork, view_of
from trainer.backends.fsdp.shards import AXES, SUMMED
from trainer.backends.offload import Offloadable
from trainer.backends.ops.interface import PLAIN, Ops
from trainer.config import Config
from trainer.devices import Device
from trainer.models import adapters
from trainer.models.parallel import TrainLayout
from trainer.models.slices import TensorSlice
from trainer.weights.pretrained import Pretrained

MOMENTS = ("exp_avg", "exp_avg_sq")


class FsdpPolicy(FsdpNetwork, Policy):
    """An `FsdpNetwork` that is trained, with torch's AdamW over each rank's shards."""

    def __init__(
        self,
        config: Config,
        base: Pretrained,
        layout: TrainLayout,
        device: Device,
        heartbeat: Callable[[], None],
        ops: Ops = PLAIN,
    ) -> None:
        super().__init__(
            config, base, adapters.for_backend(base.architecture, config), layout, device, heartbeat, True, ops
        )
        train, rank = config.train, dist.get_rank()
        self._max_norm, self._adapter_modules = train.max_grad_norm, self.linears.values()
        self._trained = {name: self.local[name] for name, each in self.parameters.items() if each.requires_grad}
        # If several ranks hold a tensor, only one copy counts towards the gradient norm and is saved.
        self._replicated = set(self._trained) if self.adapters else self.shards.replicated
        self._originals = {
            name
            for name in self._trained
            if name in self.shards.axes or (rank if name in self._replicated else rank % layout.tp) == 0
        }
        decay = {
            name: 0.0 if name.endswith("bias") or t.ndim == 1 else train.weight_decay
            for name, t in self._trained.items()
        }
        groups = [
            {"params": [t for name, t in self._trained.items() if decay[name] == value], "weight_decay": value}
            for value in sorted(set(decay.values()))
        ]
        self._adam = torch.optim.AdamW(groups, betas=train.betas, eps=train.eps, fused=True)
        for tensor in self._trained.values():
            moments = {kind: torch.zeros_like(tensor) for kind in MOMENTS}
            self._adam.state[tensor] = moments | {"step": torch.zeros((), device=tensor.device)}

        frozen = [tensor for name, tensor in self.local.items() if name not in self._trained]
        self.weights = Offloadable(self._trained.values(), device, constant=frozen)
        self.gradients = Offloadable([], device)  # they exist only during an update
        self.optimizer_state = Offloadable(
            (state[kind] for state in self._adam.state.values() for kind in MOMENTS), device
        )
        self._keep_reference(config)

    def state(self, *, copies: bool = False) -> Iterator[tuple[str, TensorSlice, Tensor]]:
        for name, tensor in self._trained.items():
            kinds = {"weight": tensor} | {kind: self._adam.state[tensor][kind] for kind in MOMENTS}
            for flat in self.slices[name] if copies or name in self._originals else []:
                yield from ((kind, flat, view_of(values, flat)) for kind, values in kinds.items())

    def step(self, lr: float) -> float:
        gradients = {name: self._gradient(name) for name in self._trained}
        norm = self._norm([gradient for name, gradient in gradients.items() if name in self._originals])
        if math.isfinite(norm):
            for name, gradient in gradients.items():
                if 0 < self._max_norm < norm:
                    gradient.mul_(self._max_norm / (norm + 1e-6))
                self._trained[name].grad = gradient if gradient.numel() else None
            for group in self._adam.param_groups:
                group["lr"] = lr
            self._adam.step()
            self._adam.zero_grad()
        return norm

    def resume(self, updates: int) -> None:
        for state in self._adam.state.values():
            state["step"].fill_(updates)

    def _gradient(self, name: str) -> Tensor:
        """Detach a parameter's gradient from it, and reduce it over the ranks that FSDP does not cover. Collective."""
        parameter = self.parameters[name]
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:
            gradient = torch.zeros_like(parameter)
        if name in self._replicated:
            dist.all_reduce(gradient, group=self.dp)
        else:
            gradient = gradient.to_local()
        if self.layout.tp > 1 and name not in self.shards.axes:
            dist.all_reduce(gradient, group=self.tp)
            style = self.shards.styles.get(name.rpartition(".lora_" if self.adapters else ".")[0])
            # In these cases every rank already had the full gradient. It is averaged all the same, because a GPU's
            # atomics round differently on each rank, and the copies would drift apart.
            if style not in (AXES if self.adapters else (SUMMED,)):
                gradient.div_(self.layout.tp)
        return gradient

    def _zero_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None
