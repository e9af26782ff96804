"""Megatron-Core's distributed AdamW, with state that can be named, saved and moved."""

from dataclasses import dataclass

import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from trainer.backends.megatron.spec import engine_config
from trainer.backends.offload import storage_of
from trainer.config import Train
from trainer.devices import Device


@dataclass(frozen=True)
class Shard:
    """The flat range of a parameter that this rank updates."""

    parameter: torch.nn.Parameter
    start: int
    master: Tensor
    moments: dict[str, Tensor]
    host_gradient: Tensor | None

    @property
    def state(self) -> dict[str, Tensor]:
        return {"weight": self.master.data} | self.moments

    @property
    def gradient(self) -> Tensor:
        return self.parameter.main_grad.view(-1)[self.start : self.start + len(self.master)]  # type: ignore[attr-defined]


class Optimizer:
    """Megatron's distributed AdamW. Build it after the weights are loaded, since it copies its masters from them."""

    def __init__(self, model: DistributedDataParallel, train: Train, device: Device) -> None:
        config = engine_config(
            OptimizerConfig,
            train,
            lr=train.lr,
            weight_decay=train.weight_decay,
            adam_beta1=train.betas[0],
            adam_beta2=train.betas[1],
            adam_eps=train.eps,
            bf16=device.dtype == torch.bfloat16,
            params_dtype=device.dtype,
            use_distributed_optimizer=True,
        )
        self._model, self._device, self._max_norm = model, device, train.max_grad_norm
        self._chain = get_megatron_optimizer(config, [model], use_gloo_process_groups=False)
        self._parts = [part for part in self._chain.chained_optimizers if not part.is_stub_optimizer]
        self.shards: list[Shard] = []
        for part in self._parts:
            for group in part.optimizer.param_groups:
                group["fused"] = True
                # Megatron only marks the norms and biases; its scheduler, which is not used, would exempt them.
                group["weight_decay"] = train.weight_decay * group["wd_mult"]
            for parameter, (group, index) in part.model_param_group_index_map.items():
                master = part.optimizer.param_groups[group]["params"][index]
                start = part._get_model_param_range_map(parameter)["param"].start
                self.shards.append(shard := self._shard(parameter, start, master, train.optimizer_on_host))
                part.optimizer.state[master] = shard.moments | {"step": torch.zeros((), device=master.device)}

    def _shard(self, parameter: torch.nn.Parameter, start: int, master: Tensor, on_host: bool) -> Shard:
        """Allocate Adam's state now, so that a fresh run and a resumed one offload and load the same tensors."""
        on_host = on_host and parameter.dtype == self._device.dtype  # the few float32 ones of a bfloat16 model stay
        # In float32 the master weights are the model's own.
        if on_host and storage_of(master) != storage_of(parameter):
            master.data = self._device.host_buffer(master).copy_(master.data)
        moments = {kind: torch.zeros_like(master) for kind in ("exp_avg", "exp_avg_sq")}
        return Shard(parameter, start, master, moments, self._device.host_buffer(master) if on_host else None)

    def step(self, lr: float, norm: float) -> None:
        """Clip the reduced gradients, whose global norm is `norm`, and update the weights. Collective."""
        for shard in self.shards:
            gradient = shard.gradient
            if 0 < self._max_norm < norm:
                gradient.mul_(self._max_norm / (norm + 1e-6))
            shard.master.grad = gradient if shard.host_gradient is None else shard.host_gradient.copy_(gradient)
        for group in self._chain.param_groups:
            group["lr"] = lr
        self._chain.step_with_ready_grads()
        self._chain.zero_grad()

    def resume(self, updates: int) -> None:
        """Set Adam's step count, and rebuild the model's weights from the masters. Fill the shards first."""
        for part in self._parts:
            for state in part.optimizer.state.values():
                state["step"].fill_(updates)
            part._copy_main_params_to_model_params()
        self._model.start_param_sync(force_sync=True)
